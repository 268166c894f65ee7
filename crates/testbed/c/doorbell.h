/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Sees each store to a doorbell at the moment when it is made. The doorbell's page is inaccessible,
 * and the SIGSEGV handler plays the instruction. Any other fault ends the program.
 */
#ifndef DOORBELL_H
#define DOORBELL_H

#include <stdint.h>

struct doorbell {
	uint32_t *address;
	/* For `rung` to keep the doorbell's value in. */
	uint32_t value;
	/* Runs in place of each store. */
	void (*rung)(struct doorbell *doorbell, uint32_t value);
};

void watch_doorbell(struct doorbell *doorbell, uint32_t *address, void (*rung)(struct doorbell *, uint32_t));
/* Stops watching. The page stays inaccessible, since the provider may have unmapped it already. */
void forget_doorbell(struct doorbell *doorbell);

#endif
