/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Posts and polls in every way, and prints the arguments that each tracepoint should get: those that
 * the C provider passes. Each transfer is over before the next starts, so the order is fixed.
 */
#include <inttypes.h>

#include "harness.h"

/* The device's codes, which post_send gives. */
enum { OP_SEND, OP_READ, OP_WRITE };

static const char *device;
static struct ibv_qp *sender, *receiver;
static struct ibv_cq_ex *send_cq, *recv_cq;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static unsigned int ah_number;
static uint64_t next_id = 0xf123456789abcd00;

static uint64_t expect_send(int operation, uint32_t destination, uint32_t length)
{
	printf("expect post_send %s %" PRIu64 " %d %u %u %u %u\n", device, ++next_id, operation,
	       sender->qp_num, destination, ah_number, length);
	return next_id;
}

static uint64_t receive(int sge_count)
{
	struct ibv_sge sges[] = { sge_at(mr, 1000, 500), sge_at(mr, 2000, 500) };
	struct ibv_recv_wr *bad, wr = { .wr_id = ++next_id, .sg_list = sges, .num_sge = sge_count };

	printf("expect post_recv %s %" PRIu64 " %u %d\n", device, next_id, receiver->qp_num, sge_count);
	CHECK_OK(ibv_post_recv(receiver, &wr, &bad));
	return next_id;
}

static void take(struct ibv_cq_ex *cq, bool extended)
{
	if (!extended) {
		wait_wc(ibv_cq_ex_to_cq(cq));
		return;
	}
	WAIT_UNTIL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}) == 0);
	ibv_end_poll(cq);
}

static void expect_sent(uint64_t id, int status, int opcode)
{
	printf("expect process_completion %s %" PRIu64 " %d %d %u %u %u 0\n", device, id, status, opcode,
	       sender->qp_num, UINT32_MAX, UINT16_MAX);
}

static void expect_received(uint64_t id, int opcode, uint32_t length)
{
	printf("expect process_completion %s %" PRIu64 " 0 %d %u %u %u %u\n", device, id, opcode,
	       sender->qp_num, receiver->qp_num, ah_number, length);
}

static void plain_send(void)
{
	uint64_t recv_id = receive(1), send_id = expect_send(OP_SEND, receiver->qp_num, 100);

	CHECK_OK(post_send(sender, send_id, sge_at(mr, 0, 100), ah, receiver->qp_num));
	expect_sent(send_id, IBV_WC_SUCCESS, IBV_WC_SEND);
	take(send_cq, false);
	expect_received(recv_id, IBV_WC_RECV, 100);
	take(recv_cq, false);
}

static void failed_send(bool extended)
{
	uint64_t id = expect_send(OP_SEND, 77, 8);

	CHECK_OK(post_send(sender, id, sge_at(mr, 0, 8), ah, 77));
	expect_sent(id, IBV_WC_REM_INV_RD_REQ_ERR, IBV_WC_SEND);
	take(send_cq, extended);
}

/* An inline send, a send of two SGEs, a read and a write, in one session each way. */
static void sessions(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
	struct ibv_sge sges[] = { sge_at(mr, 0, 300), sge_at(mr, 300, 21) };
	uint64_t remote = (uintptr_t)mr->addr + 100000, first_recv = receive(2);
	uint32_t peer = receiver->qp_num;

	receive(1);
	receive(1);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	uint64_t first_send = qp->wr_id = expect_send(OP_SEND, peer, 17);

	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, mr->addr, 17);
	ibv_wr_set_ud_addr(qp, ah, peer, TEST_QKEY);
	qp->wr_id = expect_send(OP_SEND, peer, 321);
	ibv_wr_send_imm(qp, 5);
	ibv_wr_set_sge_list(qp, 2, sges);
	ibv_wr_set_ud_addr(qp, ah, peer, TEST_QKEY);
	qp->wr_id = expect_send(OP_READ, peer, 600);
	ibv_wr_rdma_read(qp, mr->rkey, remote);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, 600);
	ibv_wr_set_ud_addr(qp, ah, peer, TEST_QKEY);
	qp->wr_id = expect_send(OP_WRITE, peer, 70000);
	ibv_wr_rdma_write_imm(qp, mr->rkey, remote, 6);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, 70000);
	ibv_wr_set_ud_addr(qp, ah, peer, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qp));

	for (int i = 0; i < 4; i++) {
		expect_sent(first_send + i, IBV_WC_SUCCESS, i == 3 ? IBV_WC_RDMA_WRITE : IBV_WC_SEND);
		take(send_cq, true);
	}
	/* With the sends acknowledged, all the receives are there for one session. */
	expect_received(first_recv, IBV_WC_RECV, 17);
	expect_received(first_recv + 1, IBV_WC_RECV, 321);
	expect_received(first_recv + 2, IBV_WC_RECV_RDMA_WITH_IMM, 70000);
	CHECK_OK(ibv_start_poll(recv_cq, &(struct ibv_poll_cq_attr){}));
	CHECK_OK(ibv_next_poll(recv_cq));
	CHECK_OK(ibv_next_poll(recv_cq));
	ibv_end_poll(recv_cq);
}

static struct ibv_qp *qp_on(struct ibv_pd *pd, struct ibv_cq_ex *cq)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), 16, OPS_ALL);

	return make_qp(&attr);
}

/* With the argument `td`, the queues take the provider's paths without locks. */
int main(int argc, char **argv)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_ah_attr ah_attr;

	setlinebuf(stdout);
	device = context->device->name;
	/* Keeps the numbers away from 0, and from each other. */
	for (int i = 0; i < 7; i++)
		make_ah(MUST(ibv_alloc_pd(context)));
	for (int i = 0; i < 3; i++)
		qp_on(pd, make_cq(context, 16));
	mr = make_mr(pd, 200000, ACCESS_ALL);
	ah = make_ah(pd);
	CHECK_OK(efadv_query_ah(ah, &ah_attr, sizeof(ah_attr)));
	ah_number = ah_attr.ahn;

	if (argc > 1 && !strcmp(argv[1], "td")) {
		struct ibv_td *td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){}));

		pd = MUST(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = td }));
		cq_attr.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
		cq_attr.parent_domain = pd;
	}
	send_cq = MUST(ibv_create_cq_ex(context, &cq_attr));
	recv_cq = MUST(ibv_create_cq_ex(context, &cq_attr));
	sender = qp_on(pd, send_cq);
	receiver = qp_on(pd, recv_cq);

	plain_send();
	failed_send(false);
	failed_send(true);
	sessions();
	puts("finished");
	return 0;
}
