/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The C provider changed here between releases. This uses only what the oldest `efadv.h` has. */
#include "cases.h"

/* Before release 59, a poll does not look at a CQ that no QP uses. */
#define STALE_ENTRY (RDMA_CORE_RELEASE < 59 ? ENOENT : EINVAL)

/* Returns a CQ that holds one flushed receive of its last QP, which has been destroyed. */
static struct ibv_cq_ex *abandoned_cq(void)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 16, .channel = MUST(ibv_create_comp_channel(context)) };
	struct ibv_cq_ex *cqx = MUST(ibv_create_cq_ex(context, &cq_attr));
	struct ibv_cq *cq = ibv_cq_ex_to_cq(cqx);
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 16, OPS_SEND);
	struct ibv_qp *qp = make_qp(&attr);
	void *cq_context;

	CHECK_OK(post_recv(qp, 1, sge_at(make_mr(pd, 64, IBV_ACCESS_LOCAL_WRITE), 0, 64)));
	/* The event shows that the entry is there, without a poll. */
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	CHECK_OK(move_qp(qp, IBV_QPS_ERR));
	CHECK_OK(ibv_get_cq_event(cq_attr.channel, &cq, &cq_context));
	ibv_ack_cq_events(cq, 1);
	CHECK_OK(ibv_destroy_qp(qp));
	return cqx;
}

CASE(its_entry_in_ibv_poll_cq, "sub_cqs=1,2")
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(abandoned_cq());
	struct ibv_wc wc;

	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), STALE_ENTRY == ENOENT ? 0 : -STALE_ENTRY);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
	CHECK_OK(ibv_destroy_cq(cq));
}

CASE(its_entry_in_ibv_start_poll, "sub_cqs=1,2")
{
	struct ibv_cq_ex *cqx = abandoned_cq();
	struct ibv_poll_cq_attr attr = { 0 };

	CHECK_EQ(ibv_start_poll(cqx, &attr), STALE_ENTRY);
	CHECK_EQ(ibv_start_poll(cqx, &attr), ENOENT);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cqx)));
}
