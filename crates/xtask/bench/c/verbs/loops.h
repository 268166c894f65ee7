/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The timed loops. Each does ROUND operations through the public API. */
#ifndef LOOPS_H
#define LOOPS_H

#include "rig.h"

/* Decides the untimed work before and after a round. */
enum loop_kind {
	POSTS_SEND_LISTS,
	POSTS_SENDS,
	POSTS_WRITES,
	POSTS_RECV_LISTS,
	POLLS_SENDS,
	POLLS_RECVS,
	POLLS_NOTHING,
	READS_COUNTER,
};

enum { COUNTER_VALUE = 42 };

struct loop {
	const char *name;
	void (*run)(void *rig);
	enum loop_kind kind;
	unsigned batch;
	unsigned inline_bytes;
};

/* NULL if there is no such loop. */
const struct loop *find_loop(const char *name);

/* A function that is compiled anew for each caller's constant arguments. */
#define TEMPLATE static inline __attribute__((always_inline))

/* Reads what it takes to dispatch a completion and, for a receive, to know its size and sender. */
TEMPLATE void read_completion(struct ibv_cq_ex *cq, struct ibv_wc *wc, enum puppet_queue queue)
{
	wc->wr_id = cq->wr_id;
	wc->status = cq->status;
	wc->opcode = ibv_wc_read_opcode(cq);
	if (queue == PUPPET_RECV_QUEUE) {
		wc->byte_len = ibv_wc_read_byte_len(cq);
		wc->wc_flags = ibv_wc_read_wc_flags(cq);
		wc->src_qp = ibv_wc_read_src_qp(cq);
		wc->slid = ibv_wc_read_slid(cq);
	}
}

#endif
