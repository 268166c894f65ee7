/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Refused posts and failed completions. */
#include "log.h"

static void begin(struct rig *rig, uint64_t wr_id)
{
	ibv_wr_start(rig->qpx);
	rig->qpx->wr_id = wr_id;
	rig->qpx->wr_flags = IBV_SEND_SIGNALED;
}

static int finish(struct rig *rig, struct ibv_sge sge, uint32_t destination)
{
	ibv_wr_set_sge(rig->qpx, sge.lkey, sge.addr, sge.length);
	ibv_wr_set_ud_addr(rig->qpx, rig->ah, destination, TEST_QKEY);
	return ibv_wr_complete(rig->qpx);
}

CASE(refused_posts)
{
	struct rig rig = make_rig();
	uint32_t qp = rig.qp->qp_num;
	struct ibv_sge sge = sge_at(rig.mr, 0, 33), sges[] = { sge, sge, sge };
	struct ibv_recv_wr *bad_recv, recv = { .sg_list = sges, .num_sge = 3 };
	struct ibv_send_wr *bad, send = {
		.sg_list = sges, .num_sge = 3, .opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED, .wr.ud.ah = rig.ah,
	};

	CHECK_EQ(ibv_post_recv(rig.qp, &recv, &bad_recv), EINVAL);
	LOGGED("ibv_post_recv on QP %u: num_sge: asked 3, the QP allows 2" INVALID, qp);
	CHECK_EQ(ibv_post_send(rig.qp, &send, &bad), EINVAL);
	LOGGED("ibv_post_send on QP %u: num_sge: asked 3, the QP allows 2" INVALID, qp);

	send.num_sge = 1;
	send.send_flags |= IBV_SEND_INLINE;
	CHECK_EQ(ibv_post_send(rig.qp, &send, &bad), EINVAL);
	LOGGED("ibv_post_send on QP %u: inline length: asked 33, the QP allows 32" INVALID, qp);

	send.send_flags = 0;
	CHECK_EQ(ibv_post_send(rig.qp, &send, &bad), EINVAL);
	LOGGED("ibv_post_send on QP %u: the send flags must have IBV_SEND_SIGNALED (2), and may add only "
	       "IBV_SEND_INLINE (8) (got 0)" INVALID, qp);

	CHECK_OK(move_qp(rig.qp, IBV_QPS_ERR));
	CHECK_EQ(post_send(rig.qp, 1, sge, rig.ah, qp), EINVAL);
	LOGGED("ibv_post_send on QP %u: the QP's state must be RTS (3) or SQD (4) (got 6)" INVALID, qp);
}

/* A session's first fault is logged where it is made, and nothing after it is. */
CASE(refused_session)
{
	struct rig rig = make_rig();

	begin(&rig, 1);
	for (int i = 0; i < 2; i++) {
		ibv_wr_send(rig.qpx);
		ibv_wr_set_inline_data(rig.qpx, rig.mr->addr, 100 + i);
	}
	CHECK_EQ(ibv_wr_complete(rig.qpx), EINVAL);
	LOGGED("an ibv_wr_* call on QP %u: inline length: asked 100, the QP allows 32" INVALID,
	       rig.qp->qp_num);
}

CASE(a_full_queue_is_only_for_debugging)
{
	struct rig rig = make_rig();
	uint32_t qp = rig.qp->qp_num;
	struct ibv_sge sge = sge_at(rig.mr, 0, 8);

	for (int i = 0; i < 16; i++) {
		CHECK_OK(post_recv(rig.qp, i, sge));
		CHECK_OK(post_send(rig.qp, i, sge, rig.ah, qp));
	}
	CHECK_EQ(post_recv(rig.qp, 16, sge), ENOMEM);
	LOGGED_AT(4, "ibv_post_recv on QP %u: the receive queue is full at 16 requests: poll its CQ "
		     "[Cannot allocate memory]", qp);
	CHECK_EQ(post_send(rig.qp, 16, sge, rig.ah, qp), ENOMEM);
	LOGGED_AT(4, "ibv_post_send on QP %u: the send queue is full at 16 requests: poll its CQ "
		     "[Cannot allocate memory]", qp);
	begin(&rig, 16);
	ibv_wr_send(rig.qpx);
	CHECK_EQ(finish(&rig, sge, qp), ENOMEM);
	LOGGED_AT(4, "an ibv_wr_* call on QP %u: the send queue is full at 16 requests: poll its CQ "
		     "[Cannot allocate memory]", qp);

	for (int i = 0; i < 32; i++)
		CHECK_EQ(wait_wc(rig.cq).status, IBV_WC_SUCCESS);
	CHECK_EQ(start_poll(rig.cqx), ENOENT);
	QUIET();
}

CASE(rdma_to_a_target_without_an_address_handle)
{
	struct rig rig = make_rig();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(rig.context));
	struct ibv_mr *remote = make_mr(pd, 64, ACCESS_ALL);
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, rig.cq, 16, OPS_ALL);
	struct ibv_qp *target = make_qp(&attr);

	begin(&rig, 0xfedcba9876543210);
	ibv_wr_rdma_read(rig.qpx, remote->rkey, (uintptr_t)remote->addr);
	CHECK_OK(finish(&rig, sge_at(rig.mr, 0, 64), target->qp_num));
	WAIT_UNTIL(start_poll(rig.cqx) == 0);
	CHECK_EQ(rig.cqx->status, IBV_WC_REM_OP_ERR);
	CHECK_EQ(ibv_wc_read_vendor_err(rig.cqx), 14);
	ibv_end_poll(rig.cqx);
	LOGGED("QP %u: send queue request 0xfedcba9876543210 failed with status 14 (REMOTE_ERROR_UNKNOWN_PEER): "
	       "the RDMA target has no address handle for this sender", rig.qp->qp_num);
}

CASE(failures_by_ibv_poll_cq)
{
	struct rig rig = make_rig();
	uint32_t qp = rig.qp->qp_num;
	struct ibv_sge sge = sge_at(rig.mr, 0, 8);

	CHECK_OK(post_send(rig.qp, 7, sge, rig.ah, qp + 1));
	CHECK_EQ(wait_wc(rig.cq).vendor_err, 9);
	LOGGED("QP %u: send queue request 0x7 failed with status 9 (REMOTE_ERROR_BAD_DEST_QPN): "
	       "the destination QP does not exist or is in the error state", qp);

	CHECK_OK(post_recv(rig.qp, 8, sge));
	CHECK_OK(move_qp(rig.qp, IBV_QPS_ERR));
	CHECK_EQ(wait_wc(rig.cq).status, IBV_WC_WR_FLUSH_ERR);
	LOGGED("QP %u: receive queue request 0x8 failed with status 1 (FLUSHED): the QP was moved to the "
	       "error state or destroyed, or the request's address handle was destroyed", qp);
}

/* The C provider posts nothing for it, so a program that relies on its completion hangs there. */
CASE(a_receive_without_sges)
{
	struct rig rig = make_rig();
	struct ibv_recv_wr *bad, recv = { .wr_id = 1 };

	CHECK_OK(ibv_post_recv(rig.qp, &recv, &bad));
	LOGGED_WITH("no SGEs");
	CHECK_OK(rig_recv(&rig, 2));
	QUIET();
}
