/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The untimed work between rounds: playing the NIC, and checking what the provider did. */
#ifndef NIC_H
#define NIC_H

#include "queues.h"

/* What the completions of a round are for. */
enum traffic {
	SENDS,
	RECVS,
	MIXED, /* a send and a receive in turn */
	UNSOLICITED, /* RDMA writes with immediate data that consume no receive */
};

/* The opcode of a round's nth completion, where the sends are not RDMA requests. */
enum ibv_wc_opcode completion_opcode(enum traffic traffic, unsigned nth);

/* Posts the requests that `count` completions need, to each QP in turn. */
void post_requests(struct queues *queues, enum traffic traffic, unsigned count);

/* Checks the bytes of each request in its ring, and writes `count` completions in order. */
void complete_requests(struct queues *queues, enum traffic traffic, unsigned count);

enum { PHASE_BIT = 1 };

/* The byte that holds the phase bit of the newest completion but `back`, on a CQ with one ring. */
uint8_t *phase_byte(const struct queues *queues, unsigned back);

/* What check_completions() expects. */
struct expected {
	enum traffic traffic;
	unsigned count;
	unsigned distinct_ids; /* fewer than `count` if the same work requests were posted again */
	bool has_qp_num; /* the loop read the QP number */
	bool has_sender; /* it read a receive's length and sender */
};

/* Checks each completion in `wcs`, and that each of the round's ids came equally often. */
void check_completions(const struct queues *queues, struct expected expected);

#endif
