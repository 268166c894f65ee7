// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Sees every store to a doorbell, at the moment it is made. The doorbell's page is inaccessible,
 * and the fault handler plays the instruction.
 */
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "world.h"

static struct doorbell *watched[CQS + 2 * QPS];

/* Decodes x86-64's `mov r32, m32`, and steps over it. False for any other instruction. */
static bool play_store(greg_t *registers, uint32_t *value)
{
	static const int by_number[] = { REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
					 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
					 REG_R12, REG_R13, REG_R14, REG_R15 };
	enum { REX = 0x40, REX_R = 4, REX_W = 8, MOV_STORE = 0x89 };
	const uint8_t *code = (const uint8_t *)registers[REG_RIP];
	uint8_t rex = (*code & 0xf0) == REX ? *code++ : 0;

	if (rex & REX_W || *code++ != MOV_STORE)
		return false;
	unsigned mode = *code >> 6, source = *code >> 3 & 7, base = *code & 7;

	code++;
	if (base == 4)
		base = *code++ & 7;
	code += mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0;
	*value = registers[by_number[source + (rex & REX_R ? 8 : 0)]];
	registers[REG_RIP] = (greg_t)code;
	return true;
}

/* The fault is synchronous, and never comes from inside the C library, so any call is safe. */
static void on_fault(int number, siginfo_t *fault, void *context)
{
	int earlier_errno = errno;
	uint32_t value;

	(void)number;
	for (size_t i = 0; i < ARRAY_SIZE(watched); i++) {
		if (!watched[i] || watched[i]->address != fault->si_addr)
			continue;
		if (!play_store(((ucontext_t *)context)->uc_mcontext.gregs, &value))
			FAIL("a doorbell was touched, but not by a 32-bit store");
		watched[i]->rung(watched[i], value);
		errno = earlier_errno;
		return;
	}
	FAIL("segmentation fault at %p", fault->si_addr);
}

void trap_doorbells(void)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	CHECK_OK(sigaction(SIGSEGV, &action, NULL));
}

static void replace(const struct doorbell *old, struct doorbell *new)
{
	size_t i = 0;

	while (watched[i] != old)
		CHECK(++i < ARRAY_SIZE(watched));
	watched[i] = new;
}

void watch_doorbell(struct doorbell *doorbell, uint32_t *address,
		    void (*rung)(struct doorbell *, uint32_t))
{
	uintptr_t page = (uintptr_t)address & -(uintptr_t)getpagesize();

	*doorbell = (struct doorbell){ .address = address, .rung = rung };
	replace(NULL, doorbell);
	CHECK_OK(mprotect((void *)page, getpagesize(), PROT_NONE));
}

void forget_doorbell(struct doorbell *doorbell)
{
	if (doorbell->address)
		replace(doorbell, NULL);
}
