// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * The trap flag costs microseconds for each instruction, so it is used once, to list the stops.
 * Each run then reaches its stop through a breakpoint.
 */
#include "scheduler.h"

#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "harness.h"
#include "stepper.h"

enum { INT3 = 0xcc, STACK_BYTES = 1 << 20 };
/* Strands that have given way to each other this often in one run will never finish. */
enum { DEADLOCK_WAITS = 1000 };

enum instruction { PRIVATE, VISIBLE, PAUSE };

static struct {
	const char *path;
	uint8_t *base;
	/* The offsets of the executable segment, rounded out to pages. */
	size_t start, end;
	/* An enum instruction for each offset. */
	uint8_t *kinds;
} code;

/* Set while list_stops() runs. */
static struct listing {
	struct stop *stops;
	size_t count, capacity;
	uint32_t *passes;
} *listing;

static struct coroutine {
	struct strand *strand;
	ucontext_t context;
	bool finished;
	uint32_t passes;
	/* The byte that the breakpoint replaces. */
	uint8_t replaced;
} coroutines[2], *running;

static ucontext_t scheduler;
static unsigned int waits;

bool is_provider_code(const void *address)
{
	return (uintptr_t)address - (uintptr_t)code.base - code.start < code.end - code.start;
}

static void set_executable(bool executable)
{
	CHECK_OK(mprotect(code.base + code.start, code.end - code.start,
			  PROT_READ | PROT_WRITE | (executable ? PROT_EXEC : 0)));
}

static void give_way(void)
{
	CHECK_OK(swapcontext(&running->context, &scheduler));
}

static void wait_for_lock(void)
{
	if (!running || ++waits > DEADLOCK_WAITS)
		FAIL("the provider waits for a lock that nobody will release");
	running->strand->waited = true;
	give_way();
}

/* A provider waits in one of these two functions, or in a loop of its own around a `pause` instruction. */
int pthread_spin_lock(pthread_spinlock_t *lock)
{
	while (pthread_spin_trylock(lock))
		wait_for_lock();
	return 0;
}

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	/* Only a strand can be stopped, and only in the provider, so no other mutex is ever left locked. */
	if (!running || !is_provider_code(__builtin_return_address(0)))
		return NEXT(pthread_mutex_lock)(mutex);
	while (pthread_mutex_trylock(mutex))
		wait_for_lock();
	return 0;
}

static void set_breakpoint(struct coroutine *coroutine, bool set)
{
	const struct strand *strand = coroutine->strand;

	if (strand->stop && !strand->stopped)
		code.base[strand->stop->offset] = set ? INT3 : coroutine->replaced;
}

/* Returns whether to step the next instruction. */
static bool on_breakpoint(greg_t *registers)
{
	if (code.kinds[(uint8_t *)registers[REG_RIP] - 1 - code.base] == PAUSE) {
		/* The second byte of a `pause` is a `nop`, so the strand can resume where it is. */
		wait_for_lock();
		return false;
	}
	registers[REG_RIP]--;
	set_breakpoint(running, false);
	/* Before the wanted pass, step over the instruction, and put the breakpoint back afterwards. */
	if (running->passes++ < running->strand->stop->pass)
		return true;
	running->strand->stopped = true;
	give_way();
	return false;
}

static void list_stop(const uint8_t *instruction)
{
	uint32_t offset = instruction - code.base;

	CHECK(listing->count < listing->capacity);
	listing->stops[listing->count++] =
		(struct stop){ offset, listing->passes[offset]++, code.kinds[offset] == VISIBLE };
}

static bool on_trap(greg_t *registers, bool breakpoint)
{
	const uint8_t *next = (uint8_t *)registers[REG_RIP];

	if (breakpoint)
		return on_breakpoint(registers);
	if (!listing) {
		set_breakpoint(running, true);
		return false;
	}
	if (is_provider_code(next)) {
		list_stop(next);
		return true;
	}
	/* Other code runs at full speed, and on_fault() sees it enter the provider again. */
	listing->stops[listing->count - 1].visible = true;
	set_executable(false);
	return false;
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	const uint8_t *instruction = (uint8_t *)registers[REG_RIP];

	(void)number;
	if (!is_provider_code(instruction))
		FAIL("code outside the provider touched freed or unmapped memory at %p", info->si_addr);
	if (!listing || info->si_addr != instruction)
		FAIL("the provider's instruction %tx touched freed or unmapped memory at %p",
		     instruction - code.base, info->si_addr);
	set_executable(true);
	list_stop(instruction);
	set_stepping(registers, true);
}

size_t list_stops(const struct strand *strand, struct stop *stops, size_t capacity)
{
	struct listing list = { stops, 0, capacity, MUST(calloc(code.end, sizeof(uint32_t))) };

	listing = &list;
	set_executable(false);
	strand->run(strand->argument);
	set_executable(true);
	listing = NULL;
	free(list.passes);
	return list.count;
}

static void run_to_the_end(void)
{
	running->strand->run(running->strand->argument);
	running->finished = true;
}

static void prepare(size_t index, struct strand *strand)
{
	static uint8_t stacks[2][STACK_BYTES];
	struct coroutine *coroutine = &coroutines[index];

	strand->stopped = strand->waited = false;
	*coroutine = (struct coroutine){
		.strand = strand,
		.replaced = strand->stop ? code.base[strand->stop->offset] : 0,
	};
	CHECK_OK(getcontext(&coroutine->context));
	coroutine->context.uc_stack = (stack_t){ .ss_sp = stacks[index], .ss_size = STACK_BYTES };
	coroutine->context.uc_link = &scheduler;
	makecontext(&coroutine->context, run_to_the_end, 0);
}

static void resume(struct coroutine *coroutine)
{
	if (coroutine->finished)
		return;
	running = coroutine;
	set_breakpoint(running, true);
	CHECK_OK(swapcontext(&scheduler, &running->context));
	set_breakpoint(running, false);
	running = NULL;
}

void interleave(struct strand *first, struct strand *second)
{
	prepare(0, first);
	prepare(1, second);
	waits = 0;
	while (!coroutines[0].finished || !coroutines[1].finished) {
		resume(&coroutines[0]);
		resume(&coroutines[1]);
	}
}

static int find_code(struct dl_phdr_info *library, size_t size, void *function)
{
	const size_t page = sysconf(_SC_PAGESIZE);

	(void)size;
	for (int i = 0; i < library->dlpi_phnum; i++) {
		const Elf64_Phdr *segment = &library->dlpi_phdr[i];

		if (segment->p_type != PT_LOAD ||
		    (uintptr_t)function - library->dlpi_addr - segment->p_vaddr >= segment->p_memsz)
			continue;
		code.path = library->dlpi_name;
		code.base = (uint8_t *)library->dlpi_addr;
		code.start = segment->p_vaddr / page * page;
		code.end = (segment->p_vaddr + segment->p_memsz + page - 1) / page * page;
		return true;
	}
	return false;
}

/* In AT&T syntax every memory operand has parentheses. `lea` and `nop` do not touch theirs. */
static enum instruction classify(const char *text)
{
	if (!strncmp(text, "pause", 5))
		return PAUSE;
	if (!strchr(text, '(') || strstr(text, "(%rsp") || !strncmp(text, "lea ", 4) || strstr(text, "nop"))
		return PRIVATE;
	return VISIBLE;
}

static void disassemble(void)
{
	char *line = NULL, text[64];
	size_t size = 0, offset;

	CHECK_OK(setenv("EFA_TEST_DISASSEMBLE", code.path, true));
	FILE *objdump = MUST(popen("exec objdump -d --no-show-raw-insn \"$EFA_TEST_DISASSEMBLE\"", "r"));

	code.kinds = MUST(calloc(code.end, 1));
	while (getline(&line, &size, objdump) > 0) {
		if (sscanf(line, "%zx:\t%63[^<#\n]", &offset, text) != 2 || !is_provider_code(code.base + offset))
			continue;
		code.kinds[offset] = classify(text);
		if (code.kinds[offset] == PAUSE)
			code.base[offset] = INT3;
	}
	free(line);
	CHECK_OK(pclose(objdump));
}

void scheduler_start(void)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	CHECK(dl_iterate_phdr(find_code, efadv_query_device));
	CHECK(!is_provider_code(scheduler_start));
	set_executable(true);
	disassemble();
	on_each_step(on_trap);
	CHECK_OK(sigaction(SIGSEGV, &action, NULL));
}
