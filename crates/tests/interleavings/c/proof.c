// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Each check can fail. These cases run on the C provider, and must find races that it is known to
 * have. Each passes when the two operations run one after the other.
 */
#include <sys/mman.h>

#include "explore.h"

static void check_caught(struct overlap overlap, const char *complaint)
{
	int log = memfd_create("log", 0), terminal = dup(STDERR_FILENO);
	char text[1024] = "";

	CHECK(dup2(log, STDERR_FILENO) >= 0);
	bool passed = explore(overlap, (struct effort){ 0 });

	CHECK(dup2(terminal, STDERR_FILENO) >= 0 && pread(log, text, sizeof(text) - 1, 0) >= 0);
	if (passed || !strstr(text, complaint) || !strstr(text, "stopped before"))
		FAIL("expected a schedule to fail with \"%s\", got: %s", complaint, text);
}

CASE(freed_memory_is_noticed, PASSIVE SMALL_DEVICE)
{
	struct overlap overlap = { .stopped = POLL_SESSION, .rival = DESTROY, .backlog = OLD_ENTRIES };

	overlap.locking = SINGLE_THREADED_CQ;
	check_caught(overlap, "touched freed or unmapped memory");
}

CASE(a_lost_completion_is_noticed, PASSIVE SMALL_DEVICE)
{
	check_caught((struct overlap){ .stopped = DESTROY, .rival = CREATE }, "was lost");
}

CASE(a_repeated_completion_is_noticed, PASSIVE SMALL_DEVICE)
{
	check_caught((struct overlap){ .stopped = POLL_SESSION, .rival = POLL_ONE, .locking = SINGLE_THREADED_CQ },
		     "completed twice");
}

CASE(false_credit_is_noticed, PASSIVE SMALL_DEVICE)
{
	check_caught((struct overlap){ .stopped = POLL_ONE, .rival = RESET, .backlog = LONE_OLD_SEND }, "in flight, took");
}
