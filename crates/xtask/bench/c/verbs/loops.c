/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "loops.h"

#include "measure.h"

/* A call through this pointer is the same whether or not the linker makes a PLT. */
struct efadv_cq *(*efadv_cq_of)(struct ibv_cq_ex *cq) = efadv_cq_from_ibv_cq_ex;

TEMPLATE void post_lists(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_qp *qp = &queues->qp->qp_base;
	struct ibv_send_wr *bad_send;
	struct ibv_recv_wr *bad_recv;

	for (unsigned i = 0; i < count; i += loop->batch) {
		if (loop->traffic == SENDS)
			REQUIRE(!ibv_post_send(qp, &queues->send_wrs[i % MAX_BATCH], &bad_send));
		else
			REQUIRE(!ibv_post_recv(qp, &queues->recv_wrs[i % MAX_BATCH], &bad_recv));
	}
}

TEMPLATE void start_request(struct ibv_qp_ex *qp, const struct request *request)
{
	if (request->op == PUPPET_OP_RDMA_READ)
		ibv_wr_rdma_read(qp, REMOTE_KEY, REMOTE_ADDRESS);
	else if (request->op == PUPPET_OP_RDMA_WRITE && request->has_imm)
		ibv_wr_rdma_write_imm(qp, REMOTE_KEY, REMOTE_ADDRESS, htobe32(IMMEDIATE));
	else if (request->op == PUPPET_OP_RDMA_WRITE)
		ibv_wr_rdma_write(qp, REMOTE_KEY, REMOTE_ADDRESS);
	else if (request->has_imm)
		ibv_wr_send_imm(qp, htobe32(IMMEDIATE));
	else
		ibv_wr_send(qp);
}

TEMPLATE void set_buffers(struct ibv_qp_ex *qp, const struct queues *queues, const struct loop *loop)
{
	const struct request *request = &loop->request;

	if (loop->list_setters && request->is_inline)
		ibv_wr_set_inline_data_list(qp, request->buffers, queues->pieces);
	else if (loop->list_setters)
		ibv_wr_set_sge_list(qp, request->buffers, queues->sges);
	else if (request->is_inline)
		ibv_wr_set_inline_data(qp, queues->pieces[0].addr, request->lengths[0]);
	else
		ibv_wr_set_sge(qp, queues->sges[0].lkey, queues->sges[0].addr, request->lengths[0]);
}

TEMPLATE void add_request(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint64_t id, const struct queues *queues,
			  const struct loop *loop)
{
	qp->wr_id = id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	start_request(qp, &loop->request);
	set_buffers(qp, queues, loop);
	ibv_wr_set_ud_addr(qp, ah, PEER_QP, QKEY);
}

TEMPLATE void post_sessions(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_qp_ex *qp = queues->qp;
	struct ibv_ah *ah = queues->rig->ah;

	for (uint64_t id = queues->first_id, end = id + count; id != end;) {
		ibv_wr_start(qp);
		for (unsigned i = 0; i < loop->batch; i++)
			add_request(qp, ah, id++, queues, loop);
		REQUIRE(!ibv_wr_complete(qp));
	}
}

TEMPLATE void poll_cq(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(queues->cq);

	for (struct ibv_wc *wc = queues->wcs; wc != queues->wcs + count; wc += loop->batch)
		REQUIRE(ibv_poll_cq(cq, loop->batch, wc) == (int)loop->batch);
}

TEMPLATE void poll_cq_nothing(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(queues->cq);

	for (unsigned i = 0; i < count; i++)
		REQUIRE(!ibv_poll_cq(cq, loop->batch, queues->wcs));
}

TEMPLATE void read_like_libfabric(struct ibv_cq_ex *cq, struct ibv_wc *wc, const struct loop *loop)
{
	if (loop->reader == EFA_FIELDS)
		wc->qp_num = ibv_wc_read_qp_num(cq);
	wc->opcode = ibv_wc_read_opcode(cq);
	REQUIRE(!efadv_wc_is_unsolicited(efadv_cq_of(cq)));
	if (loop->reader == EFA_FIELDS && (wc->opcode & IBV_WC_RECV)) {
		wc->byte_len = ibv_wc_read_byte_len(cq);
		wc->slid = ibv_wc_read_slid(cq);
		wc->src_qp = ibv_wc_read_src_qp(cq);
	}
}

TEMPLATE bool is_like_libfabric(const struct loop *loop)
{
	return loop->reader == EFA_FIELDS || loop->reader == EFA_DIRECT_FIELDS;
}

TEMPLATE void read_completion(struct ibv_cq_ex *cq, struct ibv_wc *wc, const struct loop *loop)
{
	bool client = loop->reader == CLIENT_FIELDS;
	enum ibv_wc_opcode opcode;

	wc->wr_id = cq->wr_id;
	wc->status = cq->status;
	if (is_like_libfabric(loop)) {
		read_like_libfabric(cq, wc, loop);
		return;
	}
	wc->opcode = opcode = ibv_wc_read_opcode(cq);
	if (client)
		wc->qp_num = ibv_wc_read_qp_num(cq);
	if (client ? opcode & IBV_WC_RECV : loop->traffic == RECVS) {
		wc->byte_len = ibv_wc_read_byte_len(cq);
		wc->wc_flags = ibv_wc_read_wc_flags(cq);
		if (client && (wc->wc_flags & IBV_WC_WITH_IMM))
			wc->imm_data = ibv_wc_read_imm_data(cq);
		wc->src_qp = ibv_wc_read_src_qp(cq);
		wc->slid = ibv_wc_read_slid(cq);
	}
}

TEMPLATE void poll_ex(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_cq_ex *cq = queues->cq;
	struct ibv_poll_cq_attr attr = { 0 };

	for (struct ibv_wc *wc = queues->wcs; wc != queues->wcs + count;) {
		REQUIRE(!ibv_start_poll(cq, &attr));
		read_completion(cq, wc++, loop);
		for (unsigned i = 1; i < loop->batch; i++) {
			REQUIRE(!ibv_next_poll(cq));
			read_completion(cq, wc++, loop);
		}
		ibv_end_poll(cq);
	}
}

/* Makes the ith poll of `visits`, which must find exactly one completion. */
TEMPLATE void visit(struct visits *visits, unsigned i, struct ibv_poll_cq_attr *attr, const struct loop *loop)
{
	*visits->list[i].reveals ^= PHASE_BIT;
	struct ibv_cq_ex *cq = visits->list[i].cq;

	if (loop->reader == WHOLE_WC) {
		REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(cq), loop->batch, &visits->wcs[i]) == 1);
	} else {
		REQUIRE(!ibv_start_poll(cq, attr));
		read_completion(cq, &visits->wcs[i], loop);
		REQUIRE(ibv_next_poll(cq) == ENOENT);
		ibv_end_poll(cq);
	}
}

/* This template and the next take their count from `visits`. */
TEMPLATE void poll_alone(struct visits *visits, const struct loop *loop, unsigned unused)
{
	struct ibv_poll_cq_attr attr = { 0 };

	(void)unused;
	for (unsigned i = 0, count = visits->count; i < count; i++)
		visit(visits, i, &attr, loop);
}

/*
 * A completion cannot be written before its request has an id, and the NIC must stay off the clock.
 * So each step posts a message of the next round, and polls the two completions of one of this round.
 */
TEMPLATE void exchange_messages(struct visits *visits, const struct loop *loop, unsigned unused)
{
	struct queues *sender = visits->sender, *receiver = visits->receiver;
	struct ibv_send_wr *send = &sender->send_wrs[MAX_BATCH - 1], *bad_send;
	struct ibv_recv_wr *recv = &receiver->recv_wrs[MAX_BATCH - 1], *bad_recv;
	struct ibv_poll_cq_attr attr = { 0 };
	uint64_t id = sender->first_id + ROUND;

	(void)unused;
	for (unsigned i = 0, count = visits->count; i < count; i += 2, id++) {
		recv->wr_id = id;
		REQUIRE(!ibv_post_recv(&receiver->qp->qp_base, recv, &bad_recv));
		if (loop->list_setters) {
			ibv_wr_start(sender->qp);
			add_request(sender->qp, sender->rig->ah, id, sender, loop);
			REQUIRE(!ibv_wr_complete(sender->qp));
		} else {
			send->wr_id = id;
			REQUIRE(!ibv_post_send(&sender->qp->qp_base, send, &bad_send));
		}
		visit(visits, i, &attr, loop);
		visit(visits, i + 1, &attr, loop);
	}
}

TEMPLATE void poll_ex_nothing(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_cq_ex *cq = queues->cq;
	struct ibv_poll_cq_attr attr = { 0 };

	for (unsigned i = 0; i < count; i += loop->batch)
		REQUIRE(ibv_start_poll(cq, &attr) == ENOENT);
}

TEMPLATE void read_counter(struct queues *queues, const struct loop *loop, unsigned count)
{
	struct ibv_comp_cntr *counter = queues->counter;
	uint64_t value;

	for (unsigned i = 0; i < count; i += loop->batch)
		REQUIRE(!ibv_read_comp_cntr(counter, &value) && value == COUNTER_VALUE);
}

/* Each of these gives a loop's template, and then some fields of its `struct loop`. */
#define SESSIONS post_sessions, .kind = POSTS_SESSIONS
#define LIST_SESSIONS SESSIONS, .list_setters = true
#define SEND_LISTS post_lists, .kind = POSTS_LISTS
#define RECV_LISTS SEND_LISTS, .traffic = RECVS
#define POLL_CQ(what) poll_cq, .kind = POLLS, .traffic = what, ONE_BUFFER
#define POLL_EX(what, fields) poll_ex, .kind = POLLS, .traffic = what, .reader = fields, ONE_BUFFER
#define ALONE(what, fields) poll_alone, .kind = POLLS_ALONE, .traffic = what, .reader = fields, ONE_BUFFER
#define MESSAGE(fields) exchange_messages, .kind = MESSAGES, .traffic = RECVS, .reader = fields, ONE_BUFFER

/* These describe the send requests. */
#define BUFFERS(count, ...) .request.buffers = count, .request.lengths = { __VA_ARGS__ }
#define ONE_BUFFER BUFFERS(1, MESSAGE_BYTES)
#define HEADER_AND_BUFFER BUFFERS(2, 64, MESSAGE_BYTES)
#define INLINE(limit, ...) .max_inline_data = limit, .request.is_inline = true, BUFFERS(__VA_ARGS__)
#define WRITE .request.op = PUPPET_OP_RDMA_WRITE
#define READ .request.op = PUPPET_OP_RDMA_READ
#define IMM .request.has_imm = true

/* The operations of cases.rs: X(name, batch, ...) is called NAME/BATCH, and Y(name, ...) NAME. */
#define LOOPS(X, Y)                                                                   \
	X(wr_send_list, 1, LIST_SESSIONS, ONE_BUFFER)                                 \
	X(wr_send_list2, 1, LIST_SESSIONS, HEADER_AND_BUFFER)                         \
	X(wr_send_list, 16, LIST_SESSIONS, ONE_BUFFER)                                \
	X(wr_send_list_wide, 1, LIST_SESSIONS, ONE_BUFFER, .max_inline_data = 80)     \
	X(wr_inline_list, 1, LIST_SESSIONS, INLINE(32, 1, 16))                        \
	X(wr_inline_list2_imm, 1, LIST_SESSIONS, INLINE(32, 2, 8, 16), IMM)           \
	X(wr_write_imm_list, 1, LIST_SESSIONS, ONE_BUFFER, WRITE, IMM)                \
	X(wr_write_imm_list, 16, LIST_SESSIONS, ONE_BUFFER, WRITE, IMM)               \
	X(wr_read_list, 1, LIST_SESSIONS, ONE_BUFFER, READ)                           \
	X(post_send_sge2, 1, SEND_LISTS, HEADER_AND_BUFFER)                           \
	X(post_send_inline, 1, SEND_LISTS, INLINE(32, 1, 16))                         \
	X(post_send_inline2, 1, SEND_LISTS, INLINE(32, 2, 8, 16))                     \
	X(poll_ex_mixed, 16, POLL_EX(MIXED, CLIENT_FIELDS))                           \
	X(poll_cq_mixed, 16, POLL_CQ(MIXED))                                          \
	X(poll_ex_unsolicited, 16, POLL_EX(UNSOLICITED, CLIENT_FIELDS))               \
	X(poll_cq_unsolicited, 16, POLL_CQ(UNSOLICITED))                              \
	Y(poll_ex_lone, 1, ALONE(RECVS, CLIENT_FIELDS))                               \
	Y(poll_cq_lone, 16, ALONE(RECVS, WHOLE_WC))                                   \
	X(wr_send_list2, 16, LIST_SESSIONS, HEADER_AND_BUFFER)                        \
	X(wr_inline_list2, 1, LIST_SESSIONS, INLINE(32, 2, 8, 16))                    \
	X(wr_write_list, 1, LIST_SESSIONS, ONE_BUFFER, WRITE)                         \
	X(poll_ex_efa_mixed, 16, POLL_EX(MIXED, EFA_FIELDS))                          \
	Y(poll_ex_efa_lone, 1, ALONE(RECVS, EFA_FIELDS))                              \
	Y(poll_ex_direct_lone, 1, ALONE(RECVS, EFA_DIRECT_FIELDS))                    \
	Y(poll_cq_send_lone, 16, ALONE(SENDS, WHOLE_WC))                              \
                                                                                      \
	X(post_send, 1, SEND_LISTS, ONE_BUFFER)                                       \
	X(post_send, 16, SEND_LISTS, ONE_BUFFER)                                      \
	X(wr_send, 1, SESSIONS, ONE_BUFFER)                                           \
	X(wr_send, 16, SESSIONS, ONE_BUFFER)                                          \
	X(wr_inline32, 1, SESSIONS, INLINE(32, 1, 32))                                \
	X(wr_inline32, 16, SESSIONS, INLINE(32, 1, 32))                               \
	X(wr_inline80, 1, SESSIONS, INLINE(80, 1, 80))                                \
	X(wr_rdma_write, 1, SESSIONS, ONE_BUFFER, WRITE)                              \
	X(wr_rdma_write, 16, SESSIONS, ONE_BUFFER, WRITE)                             \
	X(post_recv, 1, RECV_LISTS)                                                   \
	X(post_recv, 16, RECV_LISTS)                                                  \
	X(poll_cq_send, 16, POLL_CQ(SENDS))                                           \
	X(poll_cq_recv, 1, POLL_CQ(RECVS))                                            \
	X(poll_cq_recv, 16, POLL_CQ(RECVS))                                           \
	Y(poll_cq_empty, 16, poll_cq_nothing, .kind = POLLS_NOTHING)                  \
	X(poll_ex_send, 16, POLL_EX(SENDS, PLAIN_FIELDS))                             \
	X(poll_ex_recv, 1, POLL_EX(RECVS, PLAIN_FIELDS))                              \
	X(poll_ex_recv, 16, POLL_EX(RECVS, PLAIN_FIELDS))                             \
	Y(poll_ex_empty, 1, poll_ex_nothing, .kind = POLLS_NOTHING)                   \
                                                                                      \
	Y(message_cq, 16, MESSAGE(WHOLE_WC))                                          \
	Y(message_ex, 1, MESSAGE(EFA_FIELDS), .list_setters = true)                   \
	Y(read_counter, 1, read_counter, .kind = READS_COUNTER)

/* The description is a constant, so the compiler leaves only the loop's own calls in its function. */
#define DEFINE(id, text, size, template, ...)                                                          \
	static void run_##id(void *argument), run_batch_##id(void *argument);                          \
	static const struct loop id = {                                                                \
		.name = text, .run = run_##id, .run_batch = run_batch_##id, .batch = size, __VA_ARGS__ \
	};                                                                                             \
	static void run_##id(void *argument) { template(argument, &id, ROUND); }                       \
	static void run_batch_##id(void *argument) { template(argument, &id, size); }
#define DEFINE_BATCHED(name, batch, ...) DEFINE(name##_##batch, #name "/" #batch, batch, __VA_ARGS__)
#define DEFINE_OTHER(name, batch, ...) DEFINE(name##_##batch, #name, batch, __VA_ARGS__)
#define ADDRESS(name, batch, ...) &name##_##batch,

LOOPS(DEFINE_BATCHED, DEFINE_OTHER)

const struct loop *find_loop(const char *name)
{
	static const struct loop *const loops[] = { LOOPS(ADDRESS, ADDRESS) };

	for (size_t i = 0; i < ARRAY_SIZE(loops); i++)
		if (!strcmp(loops[i]->name, name))
			return loops[i];
	return NULL;
}

struct queue_shape loop_shape(const struct loop *loop, unsigned qps, bool thread_domain)
{
	return (struct queue_shape){
		.qps = qps,
		.depth = ROUND,
		.max_inline_data = loop->max_inline_data,
		.thread_domain = thread_domain,
		.source_gids = is_like_libfabric(loop),
		.unsolicited = is_like_libfabric(loop) || loop->traffic == UNSOLICITED,
	};
}
