/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Named cases. `PROGRAM NAME` runs one; `PROGRAM --list` prints a line for each, with its name and
 * its tags. The harness does not read tags: they tell the program's runner how to run the case.
 */
#ifndef CASES_H
#define CASES_H

#include "harness.h"

void register_case(const char *file, const char *name, const char *tags, void (*run)(void));

/* CASE(name) { ... } or CASE(name, "tags") { ... } in file.c defines the case `file::name`. */
#define CASE(name, ...)                                                   \
	static void case_##name(void);                                    \
	__attribute__((constructor)) static void register_##name(void)    \
	{                                                                 \
		register_case(__FILE__, #name, "" __VA_ARGS__, case_##name); \
	}                                                                 \
	static void case_##name(void)

#endif
