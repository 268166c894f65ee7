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

/* Nanoseconds per operation of a loop, on the provider or on the floor. */
void time_loop(const struct rig *rig, const struct job *job);
void time_floor(const struct rig *rig, const struct job *job);

/* Nanoseconds per message while this thread runs a posting loop and another polls the same QP. */
void time_duplex(const struct rig *rig, const struct loop *loop, unsigned rounds);

/* Nanoseconds to create a "context", a "cq" or a "qp" of the given depth. */
void time_creation(const struct rig *rig, const char *object, unsigned depth, unsigned rounds);

/* Bytes of private memory per QP, once each has had a session as large as its send queue. */
void weigh_qp(const struct rig *rig, struct ibv_qp_cap cap);

#endif
