/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The floor: a stub that does only the API's indirect calls, one inline lock, the store fences, the
 * slot stores and the doorbell. It checks nothing and tracks no request, so no provider can match it.
 */
#ifndef FLOOR_H
#define FLOOR_H

#include "loops.h"

/* The stub's queues. */
struct floor {
	struct ibv_qp_ex *qp;
	struct ibv_cq_ex *cq;
};

/* Sets up the one stub QP and CQ, and `efadv_cq_of`, for this loop. */
struct floor set_up_floor(const struct loop *loop, bool thread_domain);

#endif
