/* The NIC: records what each doorbell announces, and completes it in any order and any way. */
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

static bool has_short_ids(const struct queue *queue)
{
	return queue == &queue->qp->recv || !queue->qp->puppet.id64;
}

/* Which 16-bit id a request gets is the provider's business, as long as it is unique. */
static void accept_request(struct queue *queue, uint64_t id, enum puppet_op op)
{
	if (queue->pending == queue->depth)
		FAIL("more than %u requests are in flight", queue->depth);
	queue->requests[queue->pending++] = (struct request){ id, op };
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
		accept_request(&qp->send, send.req_id, send.op);
		poison(sq, sq->taken - 1, 1);
		tally_send(qp, &send);
	}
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
		accept_request(&qp->recv, recv.req_id, PUPPET_OP_SEND);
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

void device_reset_qp(struct qp *qp)
{
	/* C: after RESET it repeats the ids that were in flight, and keeps the SQ's phase. */
	qp->spent |= qp->send.pending || qp->recv.pending || qp->puppet.sq.taken & qp->puppet.sq.depth;
	TALLY_IF(!qp->spent && qp->puppet.sq.taken, "used QPs reset for another life");
	qp->send.pending = qp->recv.pending = 0;
	puppet_qp_reset(&qp->puppet);
}

static struct entry *entry_at(const struct cq *cq, unsigned sub_cq, uint32_t count)
{
	return &cq->entries[sub_cq * cq->puppet.depth + (count & (cq->puppet.depth - 1))];
}

/* Calls `visit` for each unconsumed entry of each CQ, and returns whether it ever gave true. */
static bool any_entry(bool (*visit)(struct entry *, const struct qp *), const struct qp *qp)
{
	bool found = false;

	for (int place = 0; place < CQS; place++) {
		const struct cq *cq = world.cqs[place];

		for (unsigned sub_cq = 0; cq && sub_cq < world.sub_cqs; sub_cq++)
			for (uint32_t at = cq->consumed[sub_cq]; at != cq->puppet.written[sub_cq]; at++)
				found |= visit(entry_at(cq, sub_cq, at), qp);
	}
	return found;
}

static bool orphan(struct entry *entry, const struct qp *qp)
{
	if (entry->qp != qp)
		return false;
	entry->qp = NULL;
	return true;
}

void device_remove_qp(struct qp *qp)
{
	TALLY_IF(any_entry(orphan, qp), "QPs destroyed with completions waiting");
	forget_doorbell(&qp->send.doorbell);
	forget_doorbell(&qp->recv.doorbell);
	free(qp->send.requests);
	free(qp->recv.requests);
}

static bool shares_number(struct entry *entry, const struct qp *qp)
{
	return entry->qp_num == qp->puppet.qp_num;
}

/* C: it tells a QP from an earlier one of its number only by the id's bits above the depth. */
static bool is_mistaken(struct entry *entry, const struct qp *qp)
{
	uint32_t depth = entry->is_send ? qp->send.depth : qp->recv.depth;

	return shares_number(entry, qp) &&
	       (!entry->has_generation || entry->queue_depth != depth ||
		(qp->serial - entry->qp_serial) * 2 * depth > UINT16_MAX);
}

bool device_would_confuse(const struct qp *qp)
{
	if (any_entry(is_mistaken, qp))
		return true;
	TALLY_IF(any_entry(shares_number, qp), "QP numbers reused with completions waiting");
	return false;
}

/* Returns false if the sub-CQ that it picks is full. */
static bool write_entry(struct queue *queue, const struct puppet_cqe *cqe)
{
	struct cq *cq = queue->cq;
	unsigned sub_cq = below(world.sub_cqs);
	uint32_t count = cq->puppet.written[sub_cq];

	/* C: a session reads its entry in place. */
	if (count - cq->consumed[sub_cq] + cq->in_session >= cq->puppet.depth)
		return false;
	*entry_at(cq, sub_cq, count) = (struct entry){
		.qp = queue->qp,
		.qp_serial = queue->qp->serial,
		.queue_depth = queue->depth,
		.qp_num = cqe->qp_num,
		.is_send = cqe->queue == PUPPET_SEND_QUEUE,
		.has_generation = has_short_ids(queue) && !cqe->unsolicited,
	};
	queue->qp->unpolled++;
	puppet_write_cqe(&cq->puppet, sub_cq, cqe);
	TALLY_IF(cqe->status, "failed completions");
	TALLY_IF(cqe->unsolicited, "unsolicited completions");
	TALLY_IF(sub_cq, "completions past the first sub-CQ");
	TALLY_IF((count + 1) % cq->puppet.depth == 0, "laps of a completion ring");
	return true;
}

static struct puppet_cqe any_completion(const struct queue *queue, struct request request)
{
	static union ibv_gid source;
	bool is_send = queue == &queue->qp->send;

	random_bytes(&source, sizeof(source));
	return (struct puppet_cqe){
		.queue = is_send ? PUPPET_SEND_QUEUE : PUPPET_RECV_QUEUE,
		.op = is_send ? request.op : RARELY(4, PUPPET_OP_RDMA_WRITE, PUPPET_OP_SEND),
		.req_id = request.id,
		.qp_num = queue->qp->puppet.qp_num,
		.status = RARELY(12, RARELY(8, below(256), below(20)), 0),
		.has_imm = one_in(3),
		.length = edgy(),
		.ah = RARELY(4, UINT16_MAX, edgy()),
		.src_qp_num = edgy(),
		.imm = edgy(),
		.sgid = &source,
	};
}

void device_complete(struct queue *queue)
{
	for (uint32_t left = RARELY(2, queue->pending, below(queue->pending + 1)); left; left--) {
		struct request *request = &queue->requests[below(queue->pending)];
		struct puppet_cqe cqe = any_completion(queue, *request);

		if (!write_entry(queue, &cqe))
			return;
		TALLY_IF(request != queue->requests, "completions out of order");
		queue->ids_in_use[(uint16_t)request->id / 8] &= ~(1 << request->id % 8);
		*request = queue->requests[--queue->pending];
	}
}

void device_write_unsolicited(struct qp *qp)
{
	struct puppet_cqe cqe = any_completion(&qp->recv, (struct request){ .id = edgy() });

	if (!(qp->recipe.efa.flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV))
		return;
	cqe.op = PUPPET_OP_RDMA_WRITE;
	cqe.has_imm = cqe.unsolicited = true;
	write_entry(&qp->recv, &cqe);
}

const struct entry *device_consume(struct cq *cq)
{
	for (unsigned tried = 0; tried < world.sub_cqs; tried++) {
		unsigned sub_cq = cq->turn;

		cq->turn = (sub_cq + 1) % world.sub_cqs;
		if (cq->consumed[sub_cq] == cq->puppet.written[sub_cq])
			continue;
		struct entry *entry = entry_at(cq, sub_cq, cq->consumed[sub_cq]++);

		if (entry->qp)
			entry->qp->unpolled--;
		TALLY_IF(entry->qp, "completions");
		TALLY_IF(!entry->qp, "stale completions");
		return entry;
	}
	return NULL;
}
