// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "stepper.h"

#ifdef __x86_64__
#include <signal.h>

#include "harness.h"

enum { TRAP_FLAG = 1 << 8 };

static step_handler *on_step;

void set_stepping(greg_t *registers, bool stepping)
{
	registers[REG_EFL] = (registers[REG_EFL] & ~TRAP_FLAG) | (stepping ? TRAP_FLAG : 0);
}

static void on_trap(int number, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	(void)number;
	set_stepping(registers, on_step(registers, info->si_code == SI_KERNEL));
}

void on_each_step(step_handler *handler)
{
	/* A handler may switch to another stack, whose code must be able to trap too. */
	struct sigaction action = { .sa_sigaction = on_trap, .sa_flags = SA_SIGINFO | SA_NODEFER };

	on_step = handler;
	CHECK_OK(sigaction(SIGTRAP, &action, NULL));
}

void start_stepping(void)
{
	__builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
}
#endif
