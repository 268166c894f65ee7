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

void device_open(struct device *device, unsigned sub_cqs, bool wide_ids)
{
	struct efadv_ah_attr ah_info;

	*device = (struct device){ .context = open_device(), .sub_cqs = sub_cqs, .wide_ids = wide_ids };
	REQUIRE(device->pd = ibv_alloc_pd(device->context));
	open_thread_domain(device);
	device->mr = make_mr(device->pd, MESSAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);
	fill_pattern(device->mr->addr, MESSAGE_BYTES, 1);
	device->ah = make_ah(device->pd);
	REQUIRE(!efadv_query_ah(device->ah, &ah_info, sizeof(ah_info)));
	device->ah_number = ah_info.ahn;
}

struct ibv_cq_ex *create_cq(const struct device *device, unsigned entries, bool thread_domain)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = entries,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = thread_domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0,
		.parent_domain = thread_domain ? device->thread_pd : NULL,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(device->context, &attr);

	REQUIRE(cq);
	return cq;
}

struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq_ex *cq, struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), 0, OPS_SEND | OPS_WRITE);

	attr.cap = *cap;
	attr.cap.max_send_sge = 2;
	attr.cap.max_recv_sge = 1;
	struct ibv_qp *qp = try_qp(&attr);

	REQUIRE(qp);
	*cap = attr.cap;
	return qp;
}

static void prepare_requests(struct rig *rig)
{
	rig->sge = sge_at(rig->device->mr, 0, MESSAGE_BYTES);
	/* Every 16-bit part is in use, so a truncated id shows. */
	rig->first_id = UINT64_C(0x1122334455660000);
	for (unsigned i = 0; i < MAX_BATCH; i++) {
		rig->recv_wrs[i] = (struct ibv_recv_wr){ .sg_list = &rig->sge, .num_sge = 1 };
		rig->send_wrs[i] = (struct ibv_send_wr){
			.sg_list = &rig->sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
			.wr.ud = { rig->device->ah, PEER_QP, QKEY },
		};
	}
}

struct rig *rig_create(const struct device *device, struct rig_shape shape)
{
	struct rig *rig = calloc(1, sizeof(*rig) + shape.qps * sizeof(*rig->lanes));

	REQUIRE(rig && shape.qps && shape.qps <= MAX_QPS);
	rig->device = device;
	rig->lane_count = shape.qps;
	rig->cq = create_cq(device, 2 * shape.depth, shape.thread_domain);
	REQUIRE(!puppet_cq_attach(&rig->puppet, ibv_cq_ex_to_cq(rig->cq), device->sub_cqs));
	for (struct lane *lane = rig->lanes; lane < rig->lanes + shape.qps; lane++) {
		struct ibv_qp_cap cap = {
			.max_send_wr = shape.depth,
			.max_recv_wr = shape.depth,
			.max_inline_data = shape.inline_bytes,
		};

		lane->qp = create_qp(shape.thread_domain ? device->thread_pd : device->pd, rig->cq, &cap);
		ready_qp(lane->qp);
		REQUIRE(!puppet_qp_attach(&lane->puppet, lane->qp));
		REQUIRE(lane->puppet.id64 == device->wide_ids);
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

static struct lane *lane_of(struct rig *rig, unsigned request)
{
	return &rig->lanes[request % rig->lane_count];
}

void rig_post(struct rig *rig, enum puppet_queue queue)
{
	struct ibv_send_wr send = rig->send_wrs[MAX_BATCH - 1], *bad_send;
	struct ibv_recv_wr recv = rig->recv_wrs[MAX_BATCH - 1], *bad_recv;

	for (unsigned i = 0; i < ROUND; i++) {
		send.wr_id = recv.wr_id = rig->first_id + i;
		if (queue == PUPPET_SEND_QUEUE)
			REQUIRE(!ibv_post_send(lane_of(rig, i)->qp, &send, &bad_send));
		else
			REQUIRE(!ibv_post_recv(lane_of(rig, i)->qp, &recv, &bad_recv));
	}
}

/* A device ties each work queue to one sub-CQ. */
static void write_cqe(struct rig *rig, struct lane *lane, const struct puppet_cqe *cqe)
{
	unsigned work_queue = (lane - rig->lanes) + (cqe->queue == PUPPET_RECV_QUEUE);

	puppet_write_cqe(&rig->puppet, work_queue % rig->puppet.sub_cqs, cqe);
}

static void check_payload(const struct rig *rig, const struct puppet_send *send, unsigned inline_bytes)
{
	struct buffer {
		uint32_t length, key;
		uint64_t address;
	};
	const struct buffer buffers[] = {
		{ MESSAGE_BYTES, REMOTE_KEY, REMOTE_ADDRESS },
		{ MESSAGE_BYTES, rig->sge.lkey, rig->sge.addr },
	};
	const uint8_t *payload = send->bytes + 32;

	REQUIRE(send->is_inline == !!inline_bytes && send->length == (inline_bytes ? inline_bytes : 1));
	if (inline_bytes)
		REQUIRE(!memcmp(payload, rig->device->mr->addr, inline_bytes));
	else if (send->op == PUPPET_OP_RDMA_WRITE)
		REQUIRE(!memcmp(payload, buffers, sizeof(buffers)));
	else
		REQUIRE(!memcmp(payload, &buffers[1], sizeof(buffers[1])));
}

void rig_complete_sends(struct rig *rig, enum puppet_op op, unsigned inline_bytes)
{
	for (unsigned i = 0; i < ROUND; i++) {
		struct lane *lane = lane_of(rig, i);
		struct puppet_send send;

		REQUIRE(puppet_take_send(&lane->puppet, &send));
		REQUIRE(send.phase_ok && send.op == op);
		REQUIRE(send.ah == rig->device->ah_number && send.dest_qp_num == PEER_QP && send.qkey == QKEY);
		check_payload(rig, &send, inline_bytes);
		struct puppet_cqe cqe = puppet_send_cqe(&lane->puppet, &send);

		write_cqe(rig, lane, &cqe);
	}
}

void rig_complete_recvs(struct rig *rig)
{
	for (unsigned i = 0; i < ROUND; i++) {
		struct lane *lane = lane_of(rig, i);
		struct puppet_recv recv;

		REQUIRE(puppet_take_recv(&lane->puppet, &recv));
		REQUIRE(recv.descs[0].addr == rig->sge.addr && recv.descs[0].length == MESSAGE_BYTES);
		REQUIRE(recv.descs[0].lkey_ctrl == (rig->sge.lkey | PUPPET_RECV_FIRST | PUPPET_RECV_LAST));
		struct puppet_cqe cqe = puppet_recv_cqe(&lane->puppet, &recv, MESSAGE_BYTES);

		cqe.ah = PEER_AH;
		cqe.src_qp_num = PEER_QP;
		write_cqe(rig, lane, &cqe);
	}
}

void rig_drain(struct rig *rig)
{
	REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(rig->cq), ROUND, rig->wcs) == ROUND);
}

void rig_check(struct rig *rig, enum ibv_wc_opcode opcode, unsigned distinct_ids)
{
	uint16_t seen[ROUND] = { 0 };

	for (const struct ibv_wc *wc = rig->wcs; wc < rig->wcs + ROUND; wc++) {
		uint64_t request = wc->wr_id - rig->first_id;

		REQUIRE(wc->status == IBV_WC_SUCCESS && wc->opcode == opcode);
		REQUIRE(request < distinct_ids && ++seen[request] <= ROUND / distinct_ids);
		if (opcode == IBV_WC_RECV)
			REQUIRE(wc->byte_len == MESSAGE_BYTES && wc->src_qp == PEER_QP &&
				wc->slid == PEER_AH && !wc->wc_flags);
	}
}
