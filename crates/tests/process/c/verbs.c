/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Notes what each step of the tour takes. strace sees its system calls, and so its threads and signal handlers. */
#include <malloc.h>
#include <pthread.h>
#include <signal.h>

#include "heap.h"
#include "note.h"
#include "own_stack.h"
#include "tour.h"

enum { STACK_BYTES = 1 << 17, UNTOUCHED_ERRNO = 12345 };

static const struct step *current;

static void take_current(void)
{
	long allocations = allocations_made;

	note_step(current->name);
	errno = UNTOUCHED_ERRNO;
	take_step(current);
	note_taken("errno", errno != UNTOUCHED_ERRNO);
	note_taken("heap", allocations_made > allocations);
}

static void measure(const struct step *step)
{
	current = step;
	note_taken("stack", run_on_stack(take_current, STACK_BYTES));
	note_step("");
}

CASE(footprint)
{
	/* The heap then grows once, and not during whichever step happens to fill it. */
	CHECK(mallopt(M_TOP_PAD, 1 << 26) && mallopt(M_MMAP_MAX, 0));
	free(MUST(malloc(1 << 20)));
	tour(measure);
}

/* Shows that each instrument sees what it is meant to. */
static void do_nothing(void)
{
}

static int be_a_bad_guest(void)
{
	volatile uint8_t frame[8192];

	frame[0] = 0;
	CHECK_OK(pthread_atfork(do_nothing, NULL, NULL));
	CHECK_OK(atexit(do_nothing));
	signal(SIGUSR1, SIG_IGN);
	errno = !MUST(malloc(4096));
	return frame[0];
}

static int be_a_good_guest(void)
{
	return 0;
}

CASE(decoy)
{
	check_provider();
	measure(&(struct step){ .name = "decoy", .run = on_stock() ? be_a_good_guest : be_a_bad_guest });
}
