/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Named cases. `PROGRAM NAME` runs one; `PROGRAM --list` prints a line for each, with its name and
 * its tags. The harness does not read tags: they tell the program's runner how to run the case.
 *
 *   passive        The device leaves the rings alone, and the case plays the NIC.
 *   KEY=VALUE      A key of the device's profile. setting("KEY") reads any key.
 *   KEY=A,B        One run for each value. Several such tags multiply.
 *   shape=NAME     A set of keys from crates/testbed/src/shape.rs.
 *   with_KEY=VALUE A setting for the case, which the device does not see.
 *   fault=SPEC     Passed to `efa-sim run --fault`.
 *   stock=OUTCOME  How the C provider must fail after trigger_fault(): SIGFPE, SIGSEGV, `spins`, or
 *                  `wrong` for a failed check or a crash. With `undefined`, the case does not run on it.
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
