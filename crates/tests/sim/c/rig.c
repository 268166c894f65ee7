#include "rig.h"

static void bring_up(struct ibv_qp *qp, const struct wishes *wishes)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .rnr_retry = wishes->retries };

	CHECK_OK(move_qp(qp, IBV_QPS_INIT));
	CHECK_OK(move_qp(qp, IBV_QPS_RTR));
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN |
					  (wishes->limit_retries ? IBV_QP_RNR_RETRY : 0)));
}

struct end make_end(struct wishes wishes)
{
	struct end end = { .context = open_device_at(wishes.device) };
	struct efadv_qp_init_attr efa_attr = { .flags = wishes.efa_flags };
	struct efadv_device_attr device;
	int depth = wishes.depth ?: 64;

	CHECK_OK(efadv_query_device(end.context, &device, sizeof(device)));
	bool writes = device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;

	end.pd = MUST(ibv_alloc_pd(end.context));
	if (wishes.with_channel)
		end.channel = MUST(ibv_create_comp_channel(end.context));
	end.cq = MUST(ibv_create_cq(end.context, wishes.cq_depth ?: 2 * depth, NULL, end.channel, 0));
	end.mr = make_mr(end.pd, MEMORY, writes ? ACCESS_ALL : ACCESS_ALL & ~IBV_ACCESS_REMOTE_WRITE);
	end.memory = end.mr->addr;
	end.ah = make_ah(end.pd);

	struct ibv_qp_init_attr_ex attr =
		qp_attr(end.pd, end.cq, depth, writes ? OPS_ALL : OPS_ALL & ~OPS_WRITE);

	attr.cap.max_inline_data = wishes.inline_size ?: 32;
	if (wishes.datagram) {
		attr.qp_type = IBV_QPT_UD;
		attr.send_ops_flags = OPS_SEND;
		end.qp = MUST(try_qp(&attr));
	} else {
		end.qp = MUST(efadv_create_qp_ex(end.context, &attr, &efa_attr, sizeof(efa_attr)));
	}
	if (wishes.counted) {
		struct ibv_comp_cntr_init_attr init = { .type = IBV_COMP_CNTR_TYPE_WRS };
		struct ibv_qp_attach_comp_cntr_attr attach = { .op_mask = wishes.counted };

		end.counter = MUST(ibv_create_comp_cntr(end.context, &init));
		CHECK_OK(ibv_qp_attach_comp_cntr(end.qp, end.counter, &attach));
	}
	bring_up(end.qp, &wishes);
	return end;
}

struct ibv_ah *ah_to(const struct end *from, const struct end *to)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(to->context, 1, 0, &attr.grh.dgid));
	return MUST(ibv_create_ah(from->pd, &attr));
}

void send_to(const struct end *from, uint32_t qp_num, uint64_t id, uint32_t length)
{
	CHECK_OK(post_send(from->qp, id, sge_at(from->mr, 0, length), from->ah, qp_num));
}

void receive(const struct end *end, uint64_t id, uint32_t length)
{
	CHECK_OK(post_recv(end->qp, id, sge_at(end->mr, 0, length)));
}

void rdma(const struct end *from, const struct end *to, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(from->qp);
	uint64_t remote = (uintptr_t)to->memory;

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, to->mr->rkey, remote);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, to->mr->rkey, remote);
	else
		ibv_wr_rdma_write_imm(qp, to->mr->rkey, remote, 0x1234abcd);
	ibv_wr_set_sge(qp, from->mr->lkey, (uintptr_t)from->memory, length);
	ibv_wr_set_ud_addr(qp, from->ah, to->qp->qp_num, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qp));
}

struct ibv_wc expect_at(const char *file, int line, const struct end *end, enum status status)
{
	struct ibv_wc wc = wait_wc(end->cq);

	check_eq_at(file, line, "the device's status", wc.vendor_err, status);
	return wc;
}

void settle(const struct end *end)
{
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(end->context, 1, &port));
}

uint64_t count_of(struct ibv_comp_cntr *counter)
{
	uint64_t value;

	CHECK_OK(ibv_read_comp_cntr(counter, &value));
	return value;
}

struct rings rings_of(const struct end *end)
{
	struct rings rings = { 0 };

	CHECK_OK(efadv_query_qp_wqs(end->qp, &rings.sq, &rings.rq, sizeof(rings.sq)));
	return rings;
}

void plain_wqe(const struct end *end, uint8_t wqe[64])
{
	struct efadv_ah_attr ah;

	CHECK_OK(efadv_query_ah(end->ah, &ah, sizeof(ah)));
	/* Meta descriptor, first, last, signalled; then the destination, the AH and the qkey. */
	uint32_t words[16] = { 0x1c800000, end->qp->qp_num, 0, ah.ahn, TEST_QKEY };

	memcpy(wqe, words, sizeof(words));
}

void post_raw(const struct end *end, const uint8_t wqe[64])
{
	struct rings rings = rings_of(end);

	memcpy(rings.sq.buffer, wqe, 64);
	ring(rings.sq.doorbell, 1);
}

void ring(uint32_t *doorbell, uint32_t value)
{
	__atomic_store_n(doorbell, value, __ATOMIC_RELEASE);
}
