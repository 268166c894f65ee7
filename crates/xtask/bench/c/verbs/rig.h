/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The verbs objects that a case runs on, and the untimed work that surrounds its rounds. */
#ifndef RIG_H
#define RIG_H

#include "puppet.h"

enum {
	ROUND = 256, /* operations in a round, and the usual depth of a queue */
	MAX_BATCH = 16,
	MAX_QPS = 256,
	MESSAGE_BYTES = 1024,
	PEER_QP = 0x123,
	PEER_AH = 0x45,
	QKEY = 0x11223344,
	REMOTE_KEY = 0x778899,
};

#define REMOTE_ADDRESS UINT64_C(0x7f1234567000)

/* What lasts as long as the program. */
struct device {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_pd *thread_pd; /* a parent domain with a thread domain */
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	uint16_t ah_number;
	unsigned sub_cqs;
	bool wide_ids;
};

struct rig_shape {
	unsigned qps, depth, inline_bytes;
	bool thread_domain;
};

struct lane {
	struct ibv_qp *qp;
	struct puppet_qp puppet;
};

/* One CQ with its SRD QPs. Timed loops post to the first QP. */
struct rig {
	const struct device *device;
	struct ibv_qp_ex *qp;
	struct ibv_cq_ex *cq;
	struct ibv_comp_cntr *counter;
	struct ibv_sge sge;
	uint64_t first_id; /* of the current round */
	struct ibv_send_wr send_wrs[MAX_BATCH];
	struct ibv_recv_wr recv_wrs[MAX_BATCH];
	struct ibv_wc wcs[ROUND];
	struct puppet_cq puppet;
	unsigned lane_count;
	struct lane lanes[];
};

/* Fails unless the profile has the request-id width given here. */
void device_open(struct device *device, unsigned sub_cqs, bool wide_ids);

/* Returns an SRD QP in RESET. `cap` gets the rounded depths. */
struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq_ex *cq, struct ibv_qp_cap *cap);
struct ibv_cq_ex *create_cq(const struct device *device, unsigned entries, bool thread_domain);

struct rig *rig_create(const struct device *device, struct rig_shape shape);
void rig_destroy(struct rig *rig);

/* Moves on to fresh request ids, and links the prepared WRs in chains of `batch`. */
void rig_start_round(struct rig *rig, unsigned batch);

/* Posts a round's requests, spread over the QPs in turn. */
void rig_post(struct rig *rig, enum puppet_queue queue);

/* Plays the NIC: checks each of the round's requests in its ring, and writes its completion. */
void rig_complete_sends(struct rig *rig, enum puppet_op op, unsigned inline_bytes);
void rig_complete_recvs(struct rig *rig);

/* Polls the round's completions into `wcs`. */
void rig_drain(struct rig *rig);

/* Checks `wcs`: all succeeded, and each of the round's `distinct_ids` came equally often. */
void rig_check(struct rig *rig, enum ibv_wc_opcode opcode, unsigned distinct_ids);

#endif
