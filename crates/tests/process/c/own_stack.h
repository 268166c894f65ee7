/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Runs code on a stack of a chosen size. efa-sim's stand-ins for system calls need more stack
 * than a provider does, so they move to another, as a real kernel's would. For one thread only.
 */
#ifndef OWN_STACK_H
#define OWN_STACK_H

#include <stddef.h>

/* Returns how many of the bytes the function used. An overflow ends the program. */
size_t run_on_stack(void (*function)(void), size_t size);

#endif
