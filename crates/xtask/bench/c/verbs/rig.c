/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "rig.h"

#include "measure.h"

static void open_thread_domain(struct device *device)
{
	struct ibv_td_init_attr td_attr = { 0 };
	struct ibv_parent_domain_init_attr attr = {
		.pd = device->pd,
		.td = ibv_alloc_td(device->context, &td_attr),
	};

	REQUIRE(attr.td);
	REQUIRE(device->thread_pd = ibv_alloc_parent_domain(device->context, &attr));
}

void device_open(struct device *device, unsigned sub_cqs, bool id64)
{
	struct efadv_ah_attr ah_info;

	*device = (struct device){ .context = open_device(), .sub_cqs = sub_cqs, .id64 = id64 };
	REQUIRE(device->pd = ibv_alloc_pd(device->context));
	open_thread_domain(device);
	device->mr = make_mr(device->pd, 3 * MESSAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);
	fill_pattern(device->mr->addr, device->mr->length, 1);
	device->ah = make_ah(device->pd);
	REQUIRE(!efadv_query_ah(device->ah, &ah_info, sizeof(ah_info)));
	device->ah_number = ah_info.ahn;
}

struct ibv_cq_ex *create_cq(const struct device *device, unsigned entries, struct rig_shape shape)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = entries,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = shape.thread_domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0,
		.parent_domain = shape.thread_domain ? device->thread_pd : NULL,
	};
	struct efadv_cq_init_attr efa_attr = { .wc_flags = EFADV_WC_EX_WITH_IS_UNSOLICITED };
	struct ibv_cq_ex *cq = shape.unsolicited ?
		efadv_create_cq(device->context, &attr, &efa_attr, sizeof(efa_attr)) :
		ibv_create_cq_ex(device->context, &attr);

	REQUIRE(cq);
	return cq;
}

struct ibv_qp *create_qp(const struct device *device, struct ibv_cq_ex *cq, struct ibv_qp_cap *cap,
			 struct rig_shape shape)
{
	struct ibv_pd *pd = shape.thread_domain ? device->thread_pd : device->pd;
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), 0, OPS_ALL);
	struct efadv_qp_init_attr efa_attr = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = shape.unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
	};

	attr.cap = *cap;
	attr.cap.max_send_sge = MAX_BUFFERS;
	attr.cap.max_recv_sge = 1;
	struct ibv_qp *qp = efadv_create_qp_ex(device->context, &attr, &efa_attr, sizeof(efa_attr));

	REQUIRE(qp);
	*cap = attr.cap;
	return qp;
}

static void prepare_requests(struct rig *rig)
{
	const struct request *request = &rig->request;

	/* The buffers lie apart, so that a provider cannot pass by reading on past the first. */
	for (unsigned i = 0; i < request->buffers; i++) {
		rig->sges[i] = sge_at(rig->device->mr, 2 * i * MESSAGE_BYTES, request->lengths[i]);
		rig->pieces[i].addr = (void *)(uintptr_t)rig->sges[i].addr;
		rig->pieces[i].length = request->lengths[i];
	}
	rig->recv_sge = sge_at(rig->device->mr, 0, MESSAGE_BYTES);
	/* Every 16-bit part is in use, so a truncated id shows. */
	rig->first_id = UINT64_C(0x1122334455660000);
	for (unsigned i = 0; i < MAX_BATCH; i++) {
		rig->recv_wrs[i] = (struct ibv_recv_wr){ .sg_list = &rig->recv_sge, .num_sge = 1 };
		rig->send_wrs[i] = (struct ibv_send_wr){
			.sg_list = rig->sges,
			.num_sge = request->buffers,
			.opcode = request->has_imm ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (request->is_inline ? IBV_SEND_INLINE : 0),
			.imm_data = htobe32(IMMEDIATE),
			.wr.ud = { rig->device->ah, PEER_QP, QKEY },
		};
	}
}

struct rig *rig_create(const struct device *device, struct rig_shape shape, struct request request)
{
	struct rig *rig = calloc(1, sizeof(*rig) + shape.qps * sizeof(*rig->lanes));

	REQUIRE(rig && shape.qps && shape.qps <= MAX_QPS);
	rig->device = device;
	rig->request = request;
	rig->lane_count = shape.qps;
	rig->cq = create_cq(device, 2 * shape.depth, shape);
	REQUIRE(!puppet_cq_attach(&rig->puppet, ibv_cq_ex_to_cq(rig->cq), device->sub_cqs));
	for (struct lane *lane = rig->lanes; lane < rig->lanes + shape.qps; lane++) {
		struct ibv_qp_cap cap = {
			.max_send_wr = shape.depth,
			.max_recv_wr = shape.depth,
			.max_inline_data = shape.max_inline_data,
		};

		lane->qp = create_qp(device, rig->cq, &cap, shape);
		ready_qp(lane->qp);
		REQUIRE(!puppet_qp_attach(&lane->puppet, lane->qp));
		REQUIRE(lane->puppet.id64 == device->id64);
		REQUIRE(lane->puppet.sq.entry_size == (shape.max_inline_data > 32 ? 128 : 64));
	}
	REQUIRE(rig->qp = ibv_qp_to_qp_ex(rig->lanes[0].qp));
	prepare_requests(rig);
	return rig;
}

void rig_destroy(struct rig *rig)
{
	for (unsigned i = 0; i < rig->lane_count; i++)
		REQUIRE(!ibv_destroy_qp(rig->lanes[i].qp));
	REQUIRE(!ibv_destroy_cq(ibv_cq_ex_to_cq(rig->cq)));
	if (rig->counter)
		REQUIRE(!ibv_destroy_comp_cntr(rig->counter));
	free(rig);
}

void rig_start_round(struct rig *rig, unsigned batch)
{
	rig->first_id += ROUND;
	for (unsigned i = 0; i < MAX_BATCH; i++) {
		bool last = (i + 1) % batch == 0;

		rig->send_wrs[i].wr_id = rig->recv_wrs[i].wr_id = rig->first_id + i;
		rig->send_wrs[i].next = last ? NULL : &rig->send_wrs[i + 1];
		rig->recv_wrs[i].next = last ? NULL : &rig->recv_wrs[i + 1];
	}
}
