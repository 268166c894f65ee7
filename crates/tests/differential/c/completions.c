// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The NIC's output side: it completes requests in any order and any way, and knows what each poll must find. */
#include "world.h"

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

static bool shares_number(struct entry *entry, const struct qp *qp)
{
	return entry->qp_num == qp->puppet.qp_num;
}

/* Avoided: C tells a QP from an earlier one with its number only by the id's bits above the depth. */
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

static struct entry describe_entry(struct queue *queue, const struct puppet_cqe *cqe)
{
	return (struct entry){
		.qp = queue->qp,
		.qp_serial = queue->qp->serial,
		.queue_depth = queue->depth,
		.qp_num = cqe->qp_num,
		.is_send = cqe->queue == PUPPET_SEND_QUEUE,
		.has_generation = has_short_ids(queue) && !cqe->unsolicited,
	};
}

/* Returns false if the sub-CQ that it picks is full. */
static bool write_entry(struct cq *cq, struct entry entry, const struct puppet_cqe *cqe)
{
	unsigned sub_cq = below(world.sub_cqs);
	uint32_t count = cq->puppet.written[sub_cq];

	/* Avoided: C reads a session's entry in the ring, so the device must not overwrite it. */
	if (count - cq->consumed[sub_cq] + cq->in_session >= cq->puppet.depth)
		return false;
	*entry_at(cq, sub_cq, count) = entry;
	if (entry.qp)
		entry.qp->unpolled++;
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
		struct entry entry = describe_entry(queue, &cqe);

		entry.is_direct = request->is_direct;
		if (!write_entry(queue->cq, entry, &cqe))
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
	write_entry(qp->recv.cq, describe_entry(&qp->recv, &cqe), &cqe);
}

/* The completions of requests that were in flight when their QP was destroyed or reset. */
static struct late {
	/* NULL if this element of late_entries is unused. */
	struct cq *cq;
	struct entry entry;
	struct puppet_cqe cqe;
} late_entries[8];

static void abandon_requests(struct queue *queue)
{
	for (uint32_t i = 0; i < queue->pending && i < 3; i++) {
		struct puppet_cqe cqe = any_completion(queue, queue->requests[i]);
		struct late *late = &ANY(late_entries);

		*late = (struct late){ queue->cq, describe_entry(queue, &cqe), cqe };
		late->entry.qp = NULL;
		late->entry.is_late = true;
	}
}

void device_reset_qp(struct qp *qp)
{
	/* Avoided: after RESET, C takes a late 16-bit id for one of the QP's new requests. */
	if (qp->puppet.id64)
		abandon_requests(&qp->send);
	/* Avoided: after RESET, C reuses the ids that were in flight, and keeps the send queue's phase. */
	qp->spent |= qp->send.pending || qp->recv.pending || qp->puppet.sq.taken & qp->puppet.sq.depth;
	TALLY_IF(!qp->spent && qp->puppet.sq.taken, "used QPs reset for another life");
	qp->send.pending = qp->recv.pending = 0;
	qp->posts_directly = qp->has_false_credit = false;
	qp->serial = world.incarnations++;
	puppet_qp_reset(&qp->puppet);
}

void device_remove_qp(struct qp *qp)
{
	TALLY_IF(any_entry(orphan, qp), "QPs destroyed with completions waiting");
	abandon_requests(&qp->send);
	abandon_requests(&qp->recv);
	forget_doorbell(&qp->send.doorbell);
	forget_doorbell(&qp->recv.doorbell);
	free(qp->send.requests);
	free(qp->recv.requests);
}

void device_remove_cq(const struct cq *cq)
{
	for (size_t i = 0; i < ARRAY_SIZE(late_entries); i++)
		if (late_entries[i].cq == cq)
			late_entries[i].cq = NULL;
}

static struct qp *qp_numbered(uint16_t number)
{
	for (int place = 0; place < QPS; place++)
		if (world.qps[place] && world.qps[place]->puppet.qp_num == number)
			return world.qps[place];
	return NULL;
}

void device_complete_late(void)
{
	struct late *late = &ANY(late_entries);
	struct entry entry = late->entry;
	struct qp *heir = qp_numbered(entry.qp_num);

	if (!late->cq)
		return;
	if (heir && !entry.has_generation) {
		/* Avoided: C delivers the entry even on a CQ that the QP does not use. */
		if (heir->send.cq != late->cq)
			return;
		entry.qp = heir;
	} else if (heir && is_mistaken(&entry, heir)) {
		return;
	}
	if (!write_entry(late->cq, entry, &late->cqe))
		return;
	late->cq = NULL;
	if (entry.qp)
		heir->has_false_credit = true;
	TALLY_IF(entry.qp && heir->send.pending, "late entries for a QP with sends in flight");
	TALLY_IF(entry.qp && !heir->send.pending, "late entries for a QP with no send in flight");
	TALLY_IF(heir && !entry.qp, "late entries of an earlier generation");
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
		TALLY_IF(entry->qp && entry->is_late, "late completions that were delivered");
		TALLY_IF(!entry->qp && entry->is_late, "late completions that were stale");
		TALLY_IF(entry->qp && entry->is_direct, "completions of sends that were posted directly");
		return entry;
	}
	return NULL;
}
