/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What a strand can do while another is stopped. */
#ifndef OPERATIONS_H
#define OPERATIONS_H

#include "world.h"

enum operation {
	/* On the CQ. */
	POLL_ONE,
	POLL_BATCHES,
	POLL_SESSION,
	ARM,
	/* On the shared QP. The NIC then completes some of the requests. */
	POST_SEND,
	POST_RECV,
	SEND_SESSION,
	/* On the strand's own QP. All but DESTROY go on to post, and the NIC to complete. */
	CREATE,
	RESET,
	DESTROY,
	REUSE_NUMBER,
	/* A reset of the QP on which the other strand posts. */
	RESET_SHARED,
	/* A move of the shared QP to RESET, which leaves it there. It overlaps only itself. */
	MOVE_TO_RESET,
	OPERATION_COUNT
};

enum operation_kind { POLLS, ARMS, POSTS, CONTROLS };

extern const struct operation_info {
	const char *name;
	enum operation_kind kind;
	/* Its argument is the strand's own struct queue_pair. */
	void (*run)(void *own);
} operations[OPERATION_COUNT];

/* Whether the operation resets or destroys the strand's own QP. */
static inline bool ends_a_qp(enum operation operation)
{
	return operation == RESET || operation == DESTROY || operation == REUSE_NUMBER;
}

#endif
