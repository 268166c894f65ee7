/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The queues that a case runs on. They are created anew for each sample, in the context of a rig that
 * lasts as long as the program. The rig's own CQ and QP would not do, as a case may need many of each.
 */
#ifndef QUEUES_H
#define QUEUES_H

#include "rig.h"

enum {
	ROUND = 256, /* operations in a round, and the usual depth of a queue */
	MAX_BATCH = 16,
	MAX_BUFFERS = 2,
	MAX_QPS = 256,
	MESSAGE_BYTES = 1024,
	PEER_QP = 0x123,
	PEER_AH = 0x45,
	QKEY = 0x11223344,
	REMOTE_KEY = 0x778899,
	IMMEDIATE = 0x0a0b0c0d, /* in host order */
};

#define REMOTE_ADDRESS UINT64_C(0x7f1234567000)

/* What every send request of a case looks like. */
struct request {
	enum puppet_op op;
	bool has_imm, is_inline;
	unsigned buffers;
	uint32_t lengths[MAX_BUFFERS];
};

/* How to create a case's queues. */
struct queue_shape {
	unsigned qps, depth;
	unsigned max_inline_data; /* above 32 bytes, the QPs have 128-byte WQEs */
	bool thread_domain;
	bool source_gids; /* the CQ reports the GID of an unknown sender */
	bool unsolicited; /* the QPs accept RDMA writes that consume no receive */
};

/* A QP, and the NIC's view of it. */
struct lane {
	struct ibv_qp *qp;
	struct puppet_qp puppet;
};

/* One CQ with its SRD QPs. The timed loops post to the first QP. */
struct queues {
	const struct rig *rig;
	struct ibv_qp_ex *qp;
	struct ibv_cq_ex *cq;
	struct ibv_comp_cntr *counter;
	uint16_t ah_number;
	uint64_t first_id; /* the wr_id of the current round's first request */
	struct request request;
	/* The request's buffers, in the two forms that the API takes. */
	struct ibv_sge sges[MAX_BUFFERS];
	struct ibv_data_buf pieces[MAX_BUFFERS];
	struct ibv_sge recv_sge;
	struct ibv_send_wr send_wrs[MAX_BATCH];
	struct ibv_recv_wr recv_wrs[MAX_BATCH];
	struct ibv_wc wcs[ROUND];
	struct puppet_cq puppet;
	unsigned lane_count;
	struct lane lanes[];
};

/* Creates the queues, and prepares work requests that look like `request`. The rig needs a thread domain. */
struct queues *queues_create(const struct rig *rig, struct queue_shape shape, struct request request);
void queues_destroy(struct queues *queues);

/* Moves on to fresh request ids, and links the prepared work requests in chains of `batch`. */
void queues_start_round(struct queues *queues, unsigned batch);

#endif
