/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Tries the schedules of two overlapping operations, each in a new world. */
#ifndef EXPLORE_H
#define EXPLORE_H

#include "operations.h"

/* What waits in the CQ when the operations start. An old entry is one of a QP about to be reset or destroyed. */
enum backlog {
	/* Only entries of the shared QP. OLD_ENTRIES and STALE_ENTRIES have these too. */
	NO_OLD_ENTRIES,
	/* An old send and an old receive come first. */
	OLD_ENTRIES,
	/* Before those come entries that are stale already, of a destroyed QP with the same number. */
	STALE_ENTRIES,
	/*
	 * One send's entry and no other, so that the CQ looks empty as soon as a poll has consumed it. It
	 * is old, or old with an error status, or stale already.
	 */
	LONE_OLD_SEND,
	LONE_FLUSHED_SEND,
	LONE_STALE_SEND,
	/* The poster's queue and the CQ are both full, so a new completion overwrites the oldest. */
	FULL_QUEUES,
	BACKLOG_COUNT
};

struct overlap {
	/* The first is stopped, and the second runs meanwhile. */
	enum operation stopped, rival;
	enum backlog backlog;
	enum locking locking;
	/* Check the completions only. The C provider's credit is wrong after some resets. */
	bool ignore_credit;
};

bool either_is(const struct overlap *overlap, enum operation operation);

/* What has been tried so far. */
struct tally {
	unsigned long overlaps, schedules;
	/* Schedules in which a strand waited for the other's lock, and in which both were stopped. */
	unsigned long with_a_wait, with_two_stops;
};

/* Which schedules to try. */
struct effort {
	/* Stop before every instruction, and not only before the visible ones. */
	bool every_instruction;
	/* How many random schedules to add in which the rival is stopped too. */
	unsigned int double_stops;
};

/* Returns whether every schedule passed. If not, it has said which one failed and why. */
bool explore(struct overlap overlap, struct effort effort);

struct tally tally(void);

#endif
