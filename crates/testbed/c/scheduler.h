/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Runs two functions as a scheduler might run two threads, with the switches at chosen instructions
 * of the provider. Both run on the calling thread, each on a stack of its own, so a schedule gives
 * the same result every time, however busy the machine is. It needs x86-64.
 */
#ifndef SCHEDULER_H
#define SCHEDULER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A moment in a function's run: just before the provider runs one of its instructions. */
struct stop {
	uint32_t offset; /* of the instruction, as objdump shows it */
	uint32_t pass;	 /* how many times the function has run that instruction before */
	/*
	 * The instruction uses memory other than the stack, or leaves the provider. A stop before any
	 * other instruction has the same outcome as the next stop that is visible.
	 */
	bool visible;
};

struct strand {
	void (*run)(void *argument);
	void *argument;
	/* Where the other strand takes over, or NULL. */
	const struct stop *stop;
	/* Results: it reached its stop; it had to wait for a lock that the other held. */
	bool stopped, waited;
};

/* Finds and disassembles the provider. Call it once, before the rest. */
void scheduler_start(void);

/* Whether an address lies in the provider's code. */
bool is_provider_code(const void *address);

/* Runs a strand alone under the trap flag, stores each stop that it passes, and returns their number. */
size_t list_stops(const struct strand *strand, struct stop *stops, size_t capacity);

/*
 * Runs `first` up to its stop, then `second` up to its own, then the rest of each. A strand that
 * waits for a lock gives way to the other. A deadlock or a bad memory access ends the program.
 */
void interleave(struct strand *first, struct strand *second);

#endif
