/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A full life cycle, from opening the device to closing it, as a list of single calls. */
#ifndef LIFE_H
#define LIFE_H

#include <stdbool.h>
#include <stddef.h>

struct step {
	const char *name;
	/* Returns 0 or an errno. It may be tried again after an error. */
	int (*run)(void);
	/* For a step that destroys: the object, which is NULL if it does not exist. */
	void *object;
};

extern const struct step steps[];
extern const size_t step_count;

/* Finds the device, once. */
void prepare_life(unsigned sub_cqs);
/* Checks that each object that exists still works. */
void use_everything(void);

#endif
