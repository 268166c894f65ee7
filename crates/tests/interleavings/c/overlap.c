// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Every pair of operations that a program may overlap. */
#include "explore.h"

static int count_of(const struct overlap *overlap, enum operation_kind kind)
{
	return (operations[overlap->stopped].kind == kind) + (operations[overlap->rival].kind == kind);
}

/* A program that gives up a lock may still do what the C provider's remaining locks make safe. */
static bool is_allowed(const struct overlap *overlap)
{
	if (overlap->locking == LOCKED)
		return true;
	if (count_of(overlap, POLLS) == 2)
		return !either_is(overlap, POLL_SESSION);
	if (overlap->locking == SINGLE_THREADED_CQ)
		return true;
	return count_of(overlap, POSTS) + count_of(overlap, POLLS) < 2 && !either_is(overlap, RESET_SHARED);
}

/* Whether the backlog can make a difference to this pair, and the pair makes sense. */
static bool is_worth_trying(const struct overlap *overlap)
{
	const bool has_old_entries = ends_a_qp(overlap->stopped) || ends_a_qp(overlap->rival);
	const int polls = count_of(overlap, POLLS), controls = count_of(overlap, CONTROLS);

	if (either_is(overlap, MOVE_TO_RESET))
		return overlap->stopped == overlap->rival && overlap->backlog == NO_OLD_ENTRIES;
	if (either_is(overlap, RESET_SHARED))
		return count_of(overlap, POSTS) && overlap->backlog == NO_OLD_ENTRIES;
	switch (overlap->backlog) {
	case NO_OLD_ENTRIES:
		return true;
	case OLD_ENTRIES:
		return has_old_entries && polls + controls == 2;
	case STALE_ENTRIES:
		return polls && polls + controls == 2;
	case LONE_OLD_SEND:
	case LONE_FLUSHED_SEND:
		return polls && has_old_entries;
	case LONE_STALE_SEND:
		return polls && controls;
	default:
		return polls && count_of(overlap, POSTS);
	}
}

/* docs/conformance.md lists what the C provider gets wrong. */
static bool works_on_c(const struct overlap *overlap)
{
	const bool creates = either_is(overlap, CREATE) || either_is(overlap, REUSE_NUMBER);
	const bool destroys = either_is(overlap, DESTROY) || either_is(overlap, REUSE_NUMBER);

	if (overlap->backlog == STALE_ENTRIES || overlap->backlog == LONE_STALE_SEND || either_is(overlap, RESET_SHARED))
		return false;
	if (count_of(overlap, CONTROLS) == 2 && creates && destroys && !either_is(overlap, RESET))
		return false;
	if (overlap->backlog == NO_OLD_ENTRIES || overlap->backlog == FULL_QUEUES)
		return true;
	return !creates && !either_is(overlap, RESET) && (overlap->locking == LOCKED || !either_is(overlap, POLL_SESSION));
}

/*
 * The short run shares the overlaps out among the four shapes of device, differently for each kind
 * of locking. The cheap ones that stop a poll at a single entry run on every shape.
 */
static bool is_this_shapes_turn(const struct overlap *overlap)
{
	unsigned int shape = setting("request_id_64") + 2 * (setting("sub_cqs") > 1);

	if (operations[overlap->stopped].kind == POLLS && overlap->backlog >= LONE_OLD_SEND &&
	    overlap->backlog != FULL_QUEUES)
		return true;
	/* These take long, and hardly depend on the locking. */
	if (operations[overlap->stopped].kind == CONTROLS && !count_of(overlap, POLLS) && overlap->locking != LOCKED)
		return false;
	return (overlap->stopped + overlap->rival + overlap->backlog + overlap->locking) % 4 == shape;
}

static void try_each_pair(enum locking locking)
{
	const bool exhaustive = setting("with_exhaustive");
	const struct effort effort = { .every_instruction = exhaustive, .double_stops = exhaustive ? 200 : 0 };
	struct overlap overlap = { .locking = locking };
	unsigned int failed = 0;

	for (overlap.stopped = 0; overlap.stopped < OPERATION_COUNT; overlap.stopped++) {
		for (overlap.rival = 0; overlap.rival < OPERATION_COUNT; overlap.rival++) {
			for (overlap.backlog = 0; overlap.backlog < BACKLOG_COUNT; overlap.backlog++) {
				if (is_allowed(&overlap) && is_worth_trying(&overlap) &&
				    (exhaustive || is_this_shapes_turn(&overlap)) && (!on_stock() || works_on_c(&overlap)))
					failed += !explore(overlap, effort);
			}
		}
	}
	struct tally done = tally();

	if (failed)
		FAIL("%u of %lu overlaps failed", failed, done.overlaps);
	/* If no strand ever met a lock, the operations did not overlap. */
	CHECK(done.with_a_wait);
	printf("%lu overlaps\n%lu schedules\n", done.overlaps, done.schedules);
	printf("%lu schedules in which one operation waited for the other\n", done.with_a_wait);
	printf("%lu schedules in which both were stopped\n", done.with_two_stops);
}

CASE(locked, PASSIVE SHAPES SMALL_DEVICE)
{
	try_each_pair(LOCKED);
}

CASE(on_a_single_threaded_cq, PASSIVE SHAPES SMALL_DEVICE)
{
	try_each_pair(SINGLE_THREADED_CQ);
}

CASE(in_a_thread_domain, PASSIVE SHAPES SMALL_DEVICE)
{
	try_each_pair(THREAD_DOMAIN);
}
