// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The overlaps that matter most, stopped at every instruction. Both providers must pass them. */
#include "explore.h"

static void check(struct overlap overlap)
{
	CHECK(explore(overlap, (struct effort){ .every_instruction = true, .double_stops = 20 }));
	CHECK(tally().with_two_stops);
}

/* A poller that has consumed the old entry must not take it for the new request's. */
CASE(an_old_entry_does_not_complete_a_new_request, PASSIVE ID64_SHAPES SMALL_DEVICE)
{
	struct overlap overlap = { .backlog = LONE_FLUSHED_SEND, .ignore_credit = on_stock() };

	for (int session = 0; session < 2; session++) {
		for (int reuse = 0; reuse < 2; reuse++) {
			overlap.stopped = session ? POLL_SESSION : POLL_ONE;
			overlap.rival = reuse ? REUSE_NUMBER : RESET;
			check(overlap);
		}
	}
}

/* The C provider locks in ibv_poll_cq whatever the CQ's flags, so programs may rely on these two. */
CASE(a_qp_may_be_destroyed_while_a_single_threaded_cq_is_polled, PASSIVE SHAPES SMALL_DEVICE)
{
	for (enum locking locking = SINGLE_THREADED_CQ; locking <= THREAD_DOMAIN; locking++)
		check((struct overlap){ .stopped = POLL_ONE, .rival = DESTROY, .backlog = OLD_ENTRIES, .locking = locking });
}

CASE(two_threads_may_poll_a_single_threaded_cq, PASSIVE SHAPES SMALL_DEVICE)
{
	for (enum locking locking = SINGLE_THREADED_CQ; locking <= THREAD_DOMAIN; locking++)
		check((struct overlap){ .stopped = POLL_ONE, .rival = POLL_BATCHES, .locking = locking });
}

CASE(two_threads_may_reset_one_qp, PASSIVE SHAPES SMALL_DEVICE)
{
	check((struct overlap){ .stopped = MOVE_TO_RESET, .rival = MOVE_TO_RESET });
}
