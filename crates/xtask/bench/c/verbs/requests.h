/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What the runner can ask for. Each function answers once. */
#ifndef REQUESTS_H
#define REQUESTS_H

#include "loops.h"

/* One sample of a loop. */
struct job {
	const struct loop *loop;
	struct queue_shape shape;
	bool cold; /* the completions are in no cache when a round starts */
	unsigned rounds;
};

/* Nanoseconds per operation of a loop. */
void time_loop(const struct rig *rig, const struct job *job);

/* Nanoseconds per message while this thread runs a posting loop and another polls the same QP. */
void time_duplex(const struct rig *rig, const struct loop *loop, unsigned rounds);

#endif
