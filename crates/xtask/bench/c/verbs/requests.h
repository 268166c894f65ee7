/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What the runner can ask for. Each function answers once. */
#ifndef REQUESTS_H
#define REQUESTS_H

#include "loops.h"

/* One sample of a loop. */
struct job {
	const struct loop *loop;
	struct queue_shape shape;
	unsigned rounds;
};

/* Nanoseconds per operation of a loop, with warm caches. */
void time_loop(const struct rig *rig, const struct job *job);

/*
 * Nanoseconds per operation of one batch of a loop, after `evict` has run. A poll finds `backlog`
 * completions waiting, or as many as it takes if that is more.
 */
void time_cold_batch(const struct rig *rig, const struct job *job, unsigned backlog,
		     void (*evict)(const struct queues *));

/* Nanoseconds per poll of a POLLS_ALONE loop over many CQs, whose completions are in no cache. */
void time_cold_cqs(const struct rig *rig, const struct job *job);

/* Nanoseconds per message while this thread runs a posting loop and another polls the same QP. */
void time_duplex(const struct rig *rig, const struct job *job);

#endif
