// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The NIC's input side: it records and checks what each doorbell announces. */
#include "world.h"

/* Fills the slots that the device has taken, so that a byte left out or a stray store shows. */
#define POISON 0xee

static void poison(const struct puppet_wq *wq, uint32_t first, uint32_t count)
{
	for (uint32_t at = first; at != first + count; at++)
		memset(wq->ring + (size_t)(at & (wq->depth - 1)) * wq->entry_size, POISON,
		       wq->entry_size);
}

static size_t stray_bytes(const struct puppet_wq *wq)
{
	size_t count = 0;

	for (size_t i = 0; i < (size_t)wq->depth * wq->entry_size; i++)
		count += wq->ring[i] != POISON;
	return count;
}

void device_note_stray_stores(const struct qp *qp)
{
	note("bytes stored and not announced: %zu in the SQ, %zu in the RQ",
	     stray_bytes(&qp->puppet.sq), stray_bytes(&qp->puppet.rq));
}

/* Which 16-bit id a request gets is the provider's business, as long as it is unique. */
static void accept_request(struct queue *queue, struct request request)
{
	const uint64_t id = request.id;

	if (queue->pending == queue->depth)
		FAIL("more than %u requests are in flight", queue->depth);
	queue->requests[queue->pending++] = request;
	if (!has_short_ids(queue))
		return;
	CHECK(id <= UINT16_MAX);
	if (queue->ids_in_use[id / 8] & 1 << id % 8)
		FAIL("two requests in flight have the id %#x", (unsigned)id);
	queue->ids_in_use[id / 8] |= 1 << id % 8;
}

static void tally_send(const struct qp *qp, const struct puppet_send *send)
{
	bool is_write = send->op == PUPPET_OP_RDMA_WRITE;

	TALLY("send WQEs");
	TALLY_IF(send->op == PUPPET_OP_SEND && !send->has_imm, "sends");
	TALLY_IF(send->op == PUPPET_OP_SEND && send->has_imm, "sends with immediate data");
	TALLY_IF(send->op == PUPPET_OP_SEND && send->is_inline, "inline sends");
	TALLY_IF(send->op == PUPPET_OP_RDMA_READ, "RDMA reads");
	TALLY_IF(is_write && !send->has_imm, "RDMA writes");
	TALLY_IF(is_write && send->has_imm, "RDMA writes with immediate data");
	TALLY_IF(is_write && send->is_inline, "inline RDMA writes");
	TALLY_IF(qp->puppet.sq.entry_size == 128, "WQEs of 128 bytes");
	TALLY_IF(qp->puppet.id64, "WQEs with 64-bit ids");
	TALLY_IF(qp->puppet.sq.taken % qp->puppet.sq.depth == 0, "laps of a send ring");
}

static void on_send_doorbell(struct doorbell *doorbell, uint32_t value)
{
	struct qp *qp = ((struct queue *)doorbell)->qp;
	struct puppet_wq *sq = &qp->puppet.sq;
	struct puppet_send send;

	note("SQ doorbell of QP %u: %#x", qp->puppet.qp_num, value);
	TALLY("doorbells");
	TALLY_IF(value < doorbell->value, "wraps of a 16-bit SQ index");
	doorbell->value = value;
	TALLY_IF(puppet_pending(sq) == sq->max_batch, "doorbells at the batch limit");
	while (puppet_take_send(&qp->puppet, &send)) {
		if (!qp->puppet.id64)
			memset(send.bytes, 0, sizeof(uint16_t));
		note_bytes("WQE", send.bytes, sq->entry_size);
		accept_request(&qp->send, (struct request){ .id = send.req_id, .op = send.op });
		poison(sq, sq->taken - 1, 1);
		tally_send(qp, &send);
	}
}

/* A provider never reads the send ring or its doorbell, so the WQEs need not really be written. */
void device_accept_direct_sends(struct qp *qp)
{
	for (uint32_t left = below(qp->send.depth - qp->send.pending + 1) % 16; left; left--)
		accept_request(&qp->send, (struct request){ .id = edgy(), .op = below(3), .is_direct = true });
}

static void on_recv_doorbell(struct doorbell *doorbell, uint32_t value)
{
	struct qp *qp = ((struct queue *)doorbell)->qp;
	struct puppet_wq *rq = &qp->puppet.rq;
	struct puppet_recv recv;

	if (value == doorbell->value)
		return note("RQ doorbell repeated");
	note("RQ doorbell of QP %u: %#x", qp->puppet.qp_num, value);
	TALLY("doorbells");
	TALLY_IF(value < doorbell->value, "wraps of a 16-bit RQ index");
	doorbell->value = value;
	while (puppet_take_recv(&qp->puppet, &recv)) {
		recv.descs[0].req_id = 0;
		note_bytes("descriptors", recv.descs, recv.count * sizeof(recv.descs[0]));
		accept_request(&qp->recv, (struct request){ .id = recv.req_id, .op = PUPPET_OP_SEND });
		poison(rq, rq->taken - recv.count, recv.count);
		TALLY("receive requests");
	}
	CHECK_EQ(puppet_pending(rq), 0);
}

static void on_cq_doorbell(struct doorbell *doorbell, uint32_t value)
{
	note("CQ doorbell: %#x", value);
	TALLY("doorbells");
	TALLY_IF((uint16_t)value < (uint16_t)doorbell->value, "wraps of a 16-bit CQ index");
	TALLY_IF(value >> 29 == 7, "CQs armed after three events");
	doorbell->value = value;
}

void device_add_cq(struct cq *cq)
{
	CHECK_OK(puppet_cq_attach(&cq->puppet, cq->verbs, world.sub_cqs));
	cq->entries = MUST(calloc((size_t)cq->puppet.depth * world.sub_cqs, sizeof(*cq->entries)));
	if (cq->puppet.doorbell)
		watch_doorbell(&cq->doorbell, cq->puppet.doorbell, on_cq_doorbell);
}

static void add_queue(struct qp *qp, struct queue *queue, struct puppet_wq *wq, uint32_t depth,
		      void (*rung)(struct doorbell *, uint32_t))
{
	queue->qp = qp;
	queue->depth = depth;
	queue->requests = MUST(calloc(depth, sizeof(*queue->requests)));
	watch_doorbell(&queue->doorbell, wq->doorbell, rung);
	wq->doorbell = &queue->doorbell.value;
	poison(wq, 0, wq->depth);
}

void device_add_qp(struct qp *qp)
{
	CHECK_OK(puppet_qp_attach(&qp->puppet, qp->verbs));
	add_queue(qp, &qp->send, &qp->puppet.sq, qp->cap.max_send_wr, on_send_doorbell);
	add_queue(qp, &qp->recv, &qp->puppet.rq, qp->cap.max_recv_wr, on_recv_doorbell);
}
