/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "loops.h"

#include "measure.h"

TEMPLATE void send_lists(struct rig *rig, unsigned batch)
{
	struct ibv_qp *qp = &rig->qp->qp_base;
	struct ibv_send_wr *bad;

	for (unsigned i = 0; i < ROUND; i += batch)
		REQUIRE(!ibv_post_send(qp, &rig->send_wrs[i % MAX_BATCH], &bad));
}

TEMPLATE void recv_lists(struct rig *rig, unsigned batch)
{
	struct ibv_qp *qp = &rig->qp->qp_base;
	struct ibv_recv_wr *bad;

	for (unsigned i = 0; i < ROUND; i += batch)
		REQUIRE(!ibv_post_recv(qp, &rig->recv_wrs[i % MAX_BATCH], &bad));
}

TEMPLATE void wr_sessions(struct rig *rig, unsigned batch, enum puppet_op op, unsigned inline_bytes)
{
	struct ibv_qp_ex *qp = rig->qp;
	struct ibv_ah *ah = rig->device->ah;

	for (uint64_t id = rig->first_id, end = id + ROUND; id != end;) {
		ibv_wr_start(qp);
		for (unsigned i = 0; i < batch; i++) {
			qp->wr_id = id++;
			qp->wr_flags = IBV_SEND_SIGNALED;
			if (op == PUPPET_OP_RDMA_WRITE)
				ibv_wr_rdma_write(qp, REMOTE_KEY, REMOTE_ADDRESS);
			else
				ibv_wr_send(qp);
			if (inline_bytes)
				ibv_wr_set_inline_data(qp, (void *)(uintptr_t)rig->sge.addr, inline_bytes);
			else
				ibv_wr_set_sge(qp, rig->sge.lkey, rig->sge.addr, MESSAGE_BYTES);
			ibv_wr_set_ud_addr(qp, ah, PEER_QP, QKEY);
		}
		REQUIRE(!ibv_wr_complete(qp));
	}
}

TEMPLATE void poll_cq(struct rig *rig, int batch)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(rig->cq);

	for (struct ibv_wc *wc = rig->wcs; wc != rig->wcs + ROUND; wc += batch)
		REQUIRE(ibv_poll_cq(cq, batch, wc) == batch);
}

static void poll_cq_empty(void *argument)
{
	struct rig *rig = argument;
	struct ibv_cq *cq = ibv_cq_ex_to_cq(rig->cq);

	for (unsigned i = 0; i < ROUND; i++)
		REQUIRE(!ibv_poll_cq(cq, MAX_BATCH, rig->wcs));
}

TEMPLATE void poll_ex(struct rig *rig, unsigned batch, enum puppet_queue queue)
{
	struct ibv_cq_ex *cq = rig->cq;
	struct ibv_poll_cq_attr attr = { 0 };

	for (struct ibv_wc *wc = rig->wcs; wc != rig->wcs + ROUND;) {
		REQUIRE(!ibv_start_poll(cq, &attr));
		read_completion(cq, wc++, queue);
		for (unsigned i = 1; i < batch; i++) {
			REQUIRE(!ibv_next_poll(cq));
			read_completion(cq, wc++, queue);
		}
		ibv_end_poll(cq);
	}
}

static void poll_ex_empty(void *argument)
{
	struct ibv_cq_ex *cq = ((struct rig *)argument)->cq;
	struct ibv_poll_cq_attr attr = { 0 };

	for (unsigned i = 0; i < ROUND; i++)
		REQUIRE(ibv_start_poll(cq, &attr) == ENOENT);
}

static void read_counter(void *argument)
{
	struct ibv_comp_cntr *counter = ((struct rig *)argument)->counter;
	uint64_t value;

	for (unsigned i = 0; i < ROUND; i++)
		REQUIRE(!ibv_read_comp_cntr(counter, &value) && value == COUNTER_VALUE);
}

/* Name, kind, batch, inline bytes, and the template with its arguments after the batch. */
#define BATCHED_LOOPS(X)                                                           \
	X(post_send, POSTS_SEND_LISTS, 1, 0, send_lists)                           \
	X(post_send, POSTS_SEND_LISTS, 16, 0, send_lists)                          \
	X(wr_send, POSTS_SENDS, 1, 0, wr_sessions, PUPPET_OP_SEND, 0)              \
	X(wr_send, POSTS_SENDS, 16, 0, wr_sessions, PUPPET_OP_SEND, 0)             \
	X(wr_inline32, POSTS_SENDS, 1, 32, wr_sessions, PUPPET_OP_SEND, 32)        \
	X(wr_inline32, POSTS_SENDS, 16, 32, wr_sessions, PUPPET_OP_SEND, 32)       \
	X(wr_inline80, POSTS_SENDS, 1, 80, wr_sessions, PUPPET_OP_SEND, 80)        \
	X(wr_rdma_write, POSTS_WRITES, 1, 0, wr_sessions, PUPPET_OP_RDMA_WRITE, 0) \
	X(wr_rdma_write, POSTS_WRITES, 16, 0, wr_sessions, PUPPET_OP_RDMA_WRITE, 0) \
	X(post_recv, POSTS_RECV_LISTS, 1, 0, recv_lists)                           \
	X(post_recv, POSTS_RECV_LISTS, 16, 0, recv_lists)                          \
	X(poll_cq_send, POLLS_SENDS, 16, 0, poll_cq)                               \
	X(poll_cq_recv, POLLS_RECVS, 1, 0, poll_cq)                                \
	X(poll_cq_recv, POLLS_RECVS, 16, 0, poll_cq)                               \
	X(poll_ex_send, POLLS_SENDS, 16, 0, poll_ex, PUPPET_SEND_QUEUE)            \
	X(poll_ex_recv, POLLS_RECVS, 1, 0, poll_ex, PUPPET_RECV_QUEUE)             \
	X(poll_ex_recv, POLLS_RECVS, 16, 0, poll_ex, PUPPET_RECV_QUEUE)

#define DEFINE_LOOP(name, kind, batch, inline_bytes, template, ...) \
	static void name##_##batch(void *rig)                       \
	{                                                           \
		template(rig, batch, ##__VA_ARGS__);                \
	}
#define LIST_LOOP(name, kind, batch, inline_bytes, ...) \
	{ #name "/" #batch, name##_##batch, kind, batch, inline_bytes },

BATCHED_LOOPS(DEFINE_LOOP)

static const struct loop loops[] = {
	{ "poll_cq_empty", poll_cq_empty, POLLS_NOTHING, 1, 0 },
	{ "poll_ex_empty", poll_ex_empty, POLLS_NOTHING, 1, 0 },
	{ "read_counter", read_counter, READS_COUNTER, 1, 0 },
	BATCHED_LOOPS(LIST_LOOP)
};

const struct loop *find_loop(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(loops); i++)
		if (!strcmp(loops[i].name, name))
			return &loops[i];
	return NULL;
}
