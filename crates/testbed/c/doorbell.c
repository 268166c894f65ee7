// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "doorbell.h"

#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "harness.h"
#include "stepper.h"

static struct doorbell *watched[256];

#ifdef __x86_64__
/* Decodes `mov r32, m32`, and steps over it. Returns false for any other instruction. */
static bool play_store(mcontext_t *machine, uint32_t *value)
{
	greg_t *registers = machine->gregs;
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
	*value = numbered_register(registers, source + (rex & REX_R ? 8 : 0));
	registers[REG_RIP] = (greg_t)code;
	return true;
}
#else
/* Decodes aarch64's `str wN` with any offset, and steps over it. Returns false for any other instruction. */
static bool play_store(mcontext_t *machine, uint32_t *value)
{
	const uint32_t instruction = *(const uint32_t *)machine->pc, source = instruction & 31;

	if ((instruction & 0xffc00000) != 0xb9000000 && (instruction & 0xffe00c00) != 0xb8200800)
		return false;
	*value = source == 31 ? 0 : machine->regs[source];
	machine->pc += 4;
	return true;
}
#endif

/* The fault is synchronous, and never comes from inside the C library, so any call is safe. */
static void on_fault(int number, siginfo_t *fault, void *context)
{
	int earlier_errno = errno;
	uint32_t value;

	(void)number;
	for (size_t i = 0; i < ARRAY_SIZE(watched); i++) {
		if (!watched[i] || watched[i]->address != fault->si_addr)
			continue;
		if (!play_store(&((ucontext_t *)context)->uc_mcontext, &value))
			FAIL("a doorbell was touched, but not by a 32-bit store");
		watched[i]->rung(watched[i], value);
		errno = earlier_errno;
		return;
	}
	FAIL("segmentation fault at %p", fault->si_addr);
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
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	CHECK_OK(sigaction(SIGSEGV, &action, NULL));
	*doorbell = (struct doorbell){ .address = address, .rung = rung };
	replace(NULL, doorbell);
	protect(address, sizeof(*address), PROT_NONE);
}

void forget_doorbell(struct doorbell *doorbell)
{
	if (doorbell->address)
		replace(doorbell, NULL);
}
