/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "queues.h"

#include "measure.h"

static struct ibv_cq_ex *create_cq(const struct rig *rig, unsigned entries, struct queue_shape shape)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = entries,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = shape.thread_domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0,
		.parent_domain = shape.thread_domain ? rig->pd : NULL,
	};
	struct efadv_cq_init_attr efa_attr = {
		.wc_flags = (shape.unsolicited ? EFADV_WC_EX_WITH_IS_UNSOLICITED : 0) |
			    (shape.source_gids ? EFADV_WC_EX_WITH_SGID : 0),
	};
	struct ibv_cq_ex *cq = efa_attr.wc_flags ?
		efadv_create_cq(rig->context, &attr, &efa_attr, sizeof(efa_attr)) :
		ibv_create_cq_ex(rig->context, &attr);

	REQUIRE(cq);
	return cq;
}

static struct ibv_qp *create_qp(const struct rig *rig, struct ibv_cq_ex *cq, struct ibv_qp_cap cap,
				struct queue_shape shape)
{
	struct ibv_pd *pd = shape.thread_domain ? rig->pd : rig->base_pd;
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), 0, OPS_ALL);
	struct efadv_qp_init_attr efa_attr = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = shape.unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
	};

	attr.cap = cap;
	attr.cap.max_send_sge = MAX_BUFFERS;
	attr.cap.max_recv_sge = 1;
	struct ibv_qp *qp = efadv_create_qp_ex(rig->context, &attr, &efa_attr, sizeof(efa_attr));

	REQUIRE(qp);
	return qp;
}

static void prepare_requests(struct queues *queues)
{
	const struct request *request = &queues->request;

	/* The buffers lie apart, so that a provider cannot pass by reading on past the first. */
	for (unsigned i = 0; i < request->buffers; i++) {
		queues->sges[i] = sge_at(queues->rig->mr, 2 * i * MESSAGE_BYTES, request->lengths[i]);
		queues->pieces[i].addr = (void *)(uintptr_t)queues->sges[i].addr;
		queues->pieces[i].length = request->lengths[i];
	}
	queues->recv_sge = sge_at(queues->rig->mr, 0, MESSAGE_BYTES);
	/* Every 16-bit part is in use, so a truncated id shows. */
	queues->first_id = UINT64_C(0x1122334455660000);
	for (unsigned i = 0; i < MAX_BATCH; i++) {
		queues->recv_wrs[i] = (struct ibv_recv_wr){ .sg_list = &queues->recv_sge, .num_sge = 1 };
		queues->send_wrs[i] = (struct ibv_send_wr){
			.sg_list = queues->sges,
			.num_sge = request->buffers,
			.opcode = request->has_imm ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (request->is_inline ? IBV_SEND_INLINE : 0),
			.imm_data = htobe32(IMMEDIATE),
			.wr.ud = { queues->rig->ah, PEER_QP, QKEY },
		};
	}
}

struct queues *queues_create(const struct rig *rig, struct queue_shape shape, struct request request)
{
	struct queues *queues = calloc(1, sizeof(*queues) + shape.qps * sizeof(*queues->lanes));

	REQUIRE(queues && shape.qps && shape.qps <= MAX_QPS);
	queues->rig = rig;
	queues->ah_number = ah_number(rig->ah);
	queues->request = request;
	queues->lane_count = shape.qps;
	queues->cq = create_cq(rig, 2 * shape.depth, shape);
	REQUIRE(!puppet_cq_attach(&queues->puppet, ibv_cq_ex_to_cq(queues->cq), setting("sub_cqs")));
	for (struct lane *lane = queues->lanes; lane < queues->lanes + shape.qps; lane++) {
		struct ibv_qp_cap cap = {
			.max_send_wr = shape.depth,
			.max_recv_wr = shape.depth,
			.max_inline_data = shape.max_inline_data,
		};

		lane->qp = create_qp(rig, queues->cq, cap, shape);
		ready_qp(lane->qp);
		REQUIRE(!puppet_qp_attach(&lane->puppet, lane->qp));
		REQUIRE(lane->puppet.id64 == setting("request_id_64"));
		REQUIRE(lane->puppet.sq.entry_size == (shape.max_inline_data > 32 ? 128 : 64));
	}
	REQUIRE(queues->qp = ibv_qp_to_qp_ex(queues->lanes[0].qp));
	prepare_requests(queues);
	return queues;
}

void queues_destroy(struct queues *queues)
{
	for (unsigned i = 0; i < queues->lane_count; i++)
		REQUIRE(!ibv_destroy_qp(queues->lanes[i].qp));
	REQUIRE(!ibv_destroy_cq(ibv_cq_ex_to_cq(queues->cq)));
	if (queues->counter)
		REQUIRE(!ibv_destroy_comp_cntr(queues->counter));
	free(queues);
}

void queues_start_round(struct queues *queues, unsigned batch)
{
	queues->first_id += ROUND;
	for (unsigned i = 0; i < MAX_BATCH; i++) {
		bool last = (i + 1) % batch == 0;

		queues->send_wrs[i].wr_id = queues->recv_wrs[i].wr_id = queues->first_id + i;
		queues->send_wrs[i].next = last ? NULL : &queues->send_wrs[i + 1];
		queues->recv_wrs[i].next = last ? NULL : &queues->recv_wrs[i + 1];
	}
}
