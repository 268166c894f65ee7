// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Posting: lists of sends, send sessions and lists of receives. */
#include "world.h"

enum { MAX_CHAIN = 300, MAX_BUFFERS = PUPPET_MAX_RECV_SGES + 1 };

/* In the current call, each kind of mistake is made in one of this many requests. */
static uint32_t fault_odds;

static int start_chain(uint32_t depth)
{
	int length = RARELY(10, depth + below(2), between(1, 1 << below(world.endurance ? 8 : 5)));

	fault_odds = RARELY(6, 8 * length, UINT32_MAX);
	return length < MAX_CHAIN ? length : MAX_CHAIN;
}

static bool faulty(void)
{
	return one_in(fault_odds);
}

/* The device never reads these buffers, so their addresses may be anything. */
static int fill_sges(struct ibv_sge *sges, uint32_t least, uint32_t most)
{
	int count = faulty() ? most + 1 : between(least, most);

	for (int i = 0; i < count; i++)
		sges[i] = (struct ibv_sge){ .addr = edgy(), .length = edgy(), .lkey = edgy() };
	return count;
}

static size_t inline_length(const struct qp *qp)
{
	uint32_t most = qp->cap.max_inline_data;

	return faulty() ? most + 1 : RARELY(4, most, below(most + 1));
}

static void *inline_bytes(void)
{
	static uint8_t bytes[512];
	static bool filled;

	if (!filled)
		random_bytes(bytes, sizeof(bytes));
	filled = true;
	return bytes + below(sizeof(bytes) / 2);
}

static int fill_inline(const struct qp *qp, struct ibv_data_buf *buffers)
{
	size_t left = inline_length(qp);
	int count = below(5);

	for (int i = 0; i < count; i++) {
		buffers[i] = (struct ibv_data_buf){ inline_bytes(), i + 1 < count ? below(left + 1) : left };
		left -= buffers[i].length;
	}
	return count;
}

static unsigned any_send_flags(const struct qp *qp)
{
	bool unsignalled = qp->recipe.attr.sq_sig_all ? one_in(2) : faulty();

	return (unsignalled ? 0 : IBV_SEND_SIGNALED) | (one_in(3) ? IBV_SEND_INLINE : 0) |
	       (faulty() ? 1u << below(8) & ~IBV_SEND_INLINE : 0);
}

static void fill_send(const struct qp *qp, struct ibv_send_wr *wr, struct ibv_sge *sges)
{
	struct ibv_data_buf buffers[MAX_BUFFERS];

	*wr = (struct ibv_send_wr){
		.wr_id = edgy(),
		.sg_list = sges,
		.opcode = faulty() ? below(16) : ONE_OF(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM),
		.send_flags = any_send_flags(qp),
		.imm_data = edgy(),
		.wr.ud = { .ah = any_ah(), .remote_qpn = edgy(), .remote_qkey = edgy() },
	};
	if (!(wr->send_flags & IBV_SEND_INLINE)) {
		wr->num_sge = fill_sges(sges, 0, qp->cap.max_send_sge);
		return;
	}
	wr->num_sge = fill_inline(qp, buffers);
	for (int i = 0; i < wr->num_sge; i++)
		sges[i] = (struct ibv_sge){ (uintptr_t)buffers[i].addr, buffers[i].length, edgy() };
}

/* Avoided: C overfills a queue that has false credit, so no call may ask for more room than is certain. */
static int within_credit(const struct qp *qp, int count)
{
	/* The 1 is for the completion that an open poll session has not yet released. */
	int room = (int)(qp->send.depth - qp->send.pending - qp->unpolled) - 1;

	return !qp->has_false_credit || count <= room ? count : room > 0 ? room : 0;
}

void post_sends(struct qp *qp)
{
	if (qp->posts_directly)
		return device_accept_direct_sends(qp);
	static struct ibv_sge sges[MAX_CHAIN][MAX_BUFFERS];
	static struct ibv_send_wr wrs[MAX_CHAIN];
	int count = within_credit(qp, start_chain(qp->send.depth));
	struct ibv_send_wr *bad = NULL, *list = NULL;

	for (int i = one_in(100) ? -1 : count - 1; i >= 0; i--) {
		fill_send(qp, &wrs[i], sges[i]);
		wrs[i].next = list;
		list = &wrs[i];
	}
	int error = STATUS(ibv_post_send(qp->verbs, list, &bad));

	if (bad)
		note("stopped at request %td of %d", bad - wrs, count);
	TALLY_IF(error == ENOMEM, "lists stopped by a full SQ");
	TALLY_IF(error == EINVAL && bad != wrs, "lists stopped by an invalid send");
}

void post_recvs(struct qp *qp)
{
	static struct ibv_sge sges[MAX_CHAIN][MAX_BUFFERS];
	static struct ibv_recv_wr wrs[MAX_CHAIN];
	int count = start_chain(qp->recv.depth);
	struct ibv_recv_wr *bad = NULL, *list = NULL;

	for (int i = one_in(100) ? -1 : count - 1; i >= 0; i--) {
		/* Avoided: in C, a receive with no SGEs takes a place in the queue for ever. */
		wrs[i] = (struct ibv_recv_wr){ edgy(), list, sges[i],
					       fill_sges(sges[i], 1, qp->cap.max_recv_sge) };
		list = &wrs[i];
	}
	int error = STATUS(ibv_post_recv(qp->verbs, list, &bad));

	if (bad)
		note("stopped at request %td of %d", bad - wrs, count);
	TALLY_IF(error == ENOMEM, "lists stopped by a full RQ");
	TALLY_IF(error == EINVAL && bad != wrs, "lists stopped by an invalid receive");
}

enum operation { SEND, SEND_IMM, READ, WRITE_PLAIN, WRITE_IMM, OPERATIONS };

/* Returns false if the QP lacks the operation. */
static bool begin_request(struct ibv_qp_ex *qp, enum operation operation)
{
	const void *functions[OPERATIONS] = { qp->wr_send, qp->wr_send_imm, qp->wr_rdma_read,
					      qp->wr_rdma_write, qp->wr_rdma_write_imm };
	uint32_t rkey = edgy(), immediate = edgy();
	uint64_t address = edgy();

	if (!functions[operation])
		return false;
	if (operation == SEND)
		CALL(ibv_wr_send(qp));
	else if (operation == SEND_IMM)
		CALL(ibv_wr_send_imm(qp, immediate));
	else if (operation == READ)
		CALL(ibv_wr_rdma_read(qp, rkey, address));
	else if (operation == WRITE_PLAIN)
		CALL(ibv_wr_rdma_write(qp, rkey, address));
	else
		CALL(ibv_wr_rdma_write_imm(qp, rkey, address, immediate));
	return true;
}

/* Returns whether the data is inline. */
static bool set_data(struct qp *qp, enum operation operation, bool was_inline)
{
	bool inline_writes = qp->recipe.efa.flags & EFADV_QP_FLAGS_INLINE_WRITE;
	bool may_inline = operation < READ || (operation > READ && inline_writes) || faulty();
	uint32_t most = operation < READ ? qp->cap.max_send_sge : (uint32_t)world.device.max_sge_rd;
	struct ibv_data_buf buffers[MAX_BUFFERS];
	struct ibv_sge sges[MAX_BUFFERS];
	/* Avoided: in C, an SGE that is set after inline data gives an invalid mixture of both. */
	unsigned setter = between(was_inline ? 2 : 0, was_inline || may_inline ? 3 : 1);

	switch (setter) {
	case 0:
		CALL(ibv_wr_set_sge(qp->ex, edgy(), edgy(), edgy()));
		break;
	case 1:
		CALL(ibv_wr_set_sge_list(qp->ex, fill_sges(sges, 0, most), sges));
		break;
	case 2:
		CALL(ibv_wr_set_inline_data(qp->ex, inline_bytes(), inline_length(qp)));
		break;
	default:
		CALL(ibv_wr_set_inline_data_list(qp->ex, fill_inline(qp, buffers), buffers));
	}
	return setter >= 2;
}

/* The setters come in any order. Rarely, one is left out or comes twice. */
static void set_fields(struct qp *qp, enum operation operation)
{
	enum { ADDRESS, DATA, HINTS, SETTERS };
	struct efadv_qp *efa = efadv_qp_from_ibv_qp_ex(qp->ex);
	unsigned count = RARELY(50, below(2 * SETTERS), SETTERS), stride = between(1, 2);
	bool is_inline = false;

	for (unsigned setter = below(SETTERS); count--; setter = (setter + stride) % SETTERS) {
		if (setter == ADDRESS)
			CALL(ibv_wr_set_ud_addr(qp->ex, any_ah(), edgy(), edgy()));
		else if (setter == DATA)
			is_inline = set_data(qp, operation, is_inline);
		else if (efa->wr_set_processing_hints && one_in(3))
			CALL(efadv_wr_set_processing_hints(efa, edgy()));
	}
}

void post_session(struct qp *qp)
{
	if (!qp->ex || qp->posts_directly)
		return post_sends(qp);
	int count = RARELY(50, 0, within_credit(qp, start_chain(qp->send.depth)));
	uint32_t room = qp->send.depth - qp->send.pending;

	/* A session that does not fit posts nothing, so most are cut to size. */
	if ((uint32_t)count > room / 2 + 1 && !one_in(5))
		count = room / 2 + 1;
	CALL(ibv_wr_start(qp->ex));
	for (int i = 0; i < count; i++) {
		enum operation operation = below(OPERATIONS);
		uint64_t wr_id = qp->ex->wr_id = edgy();
		unsigned flags = qp->ex->wr_flags = any_send_flags(qp);

		if (!begin_request(qp->ex, operation))
			continue;
		CHECK(qp->ex->wr_id == wr_id && qp->ex->wr_flags == flags);
		/* The builder has read both fields, so changing them must have no effect. */
		qp->ex->wr_id = qp->ex->wr_flags = edgy();
		set_fields(qp, operation);
		/* Avoided: C can spin for ever on a poll inside a send session, so no poll happens here. */
		if (one_in(100))
			device_complete(&qp->send);
		if (one_in(200))
			post_recvs(qp);
	}
	if (one_in(10)) {
		CALL(ibv_wr_abort(qp->ex));
		TALLY_IF(count, "aborted sessions");
		return;
	}
	int error = STATUS(ibv_wr_complete(qp->ex));

	TALLY_IF(error == ENOMEM, "sessions undone by a full SQ");
	TALLY_IF(error == EINVAL, "sessions undone by an invalid request");
}
