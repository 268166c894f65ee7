/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Single-steps the calling thread with x86-64's trap flag. A step costs microseconds. */
#ifndef STEPPER_H
#define STEPPER_H
#ifdef __x86_64__

#include <stdbool.h>
#include <ucontext.h>

/*
 * Runs in the SIGTRAP handler: before each instruction while the thread is stepped, and after each
 * `int3` with `breakpoint` set. Returns whether to step the next instruction.
 */
typedef bool step_handler(greg_t *registers, bool breakpoint);

void on_each_step(step_handler *handler);
/* Starts to step the caller. */
void start_stepping(void);
/* Starts or stops stepping the code that another signal's handler has interrupted. */
void set_stepping(greg_t *registers, bool stepping);

/* Returns a general register by its number in an instruction's encoding. */
static inline greg_t numbered_register(const greg_t *registers, unsigned int number)
{
	static const int by_number[] = { REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
					 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15 };

	return registers[by_number[number]];
}

#endif
#endif
