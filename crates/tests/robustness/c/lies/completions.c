// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Arbitrary CQEs. A lie may complete a request that is in flight, since nothing could tell it from
 * the truth. But that request completes only once, and frees exactly one slot.
 */
#include "lies.h"

enum { QPS = 3, CQ_DEPTH = 64, MAX_DEPTH = 32, CQE_BYTES = 32, STEPS = 400 };

/* Bits of a CQE's flags byte. */
enum { FLAGS = 3, QUEUE_SHIFT = 1, QUEUE_MASK = 3 << QUEUE_SHIFT };

struct queue {
	uint32_t depth, in_flight;
	uint64_t wr_ids[MAX_DEPTH];
	/* The device's ids of recent requests, for lies that come close to the truth. */
	uint16_t recent_ids[MAX_DEPTH];
};

static struct qp {
	struct ibv_qp *verbs;
	struct puppet_qp puppet;
	struct queue send, recv;
} qps[QPS];

static struct ibv_cq_ex *cq;
static struct puppet_cq ring;
static struct ibv_ah *ah;
static uint64_t last_wr_id;
static long written, believed, refused;

static void add_request(struct queue *queue, uint16_t id)
{
	if (queue->in_flight == queue->depth)
		FAIL("false credit: a full queue of %u took another request", queue->depth);
	queue->wr_ids[queue->in_flight++] = last_wr_id;
	queue->recent_ids[last_wr_id % MAX_DEPTH] = id;
}

/* Posts until the provider refuses, which must be exactly when the queues are full. */
static void fill(struct qp *qp)
{
	struct ibv_sge sge = { 0 };
	struct puppet_send send;
	struct puppet_recv recv;
	int error;

	while (!(error = post_send(qp->verbs, ++last_wr_id, sge, ah, 0))) {
		CHECK(puppet_take_send(&qp->puppet, &send) && send.phase_ok);
		add_request(&qp->send, send.req_id);
	}
	CHECK_EQ(error, ENOMEM);
	CHECK_EQ(qp->send.in_flight, qp->send.depth);
	while (!(error = post_recv(qp->verbs, ++last_wr_id, sge))) {
		CHECK(puppet_take_recv(&qp->puppet, &recv));
		add_request(&qp->recv, recv.req_id);
	}
	CHECK_EQ(error, ENOMEM);
	CHECK_EQ(qp->recv.in_flight, qp->recv.depth);
}

static void account_for(uint32_t qp_num, enum ibv_wc_opcode opcode, uint64_t wr_id)
{
	struct qp *qp = qps;
	uint32_t at = 0;

	while (qp->verbs->qp_num != qp_num)
		if (++qp == qps + QPS)
			FAIL("a completion names QP %u, which does not exist", qp_num);
	bool is_recv = opcode & IBV_WC_RECV;
	struct queue *queue = is_recv ? &qp->recv : &qp->send;

	believed++;
	/* An unsolicited completion has no request. */
	if (is_recv && wr_id == 0)
		return;
	/* A 64-bit id is the wr_id itself, so any value is delivered. It frees a slot only if one is in use. */
	if (!is_recv && qp->puppet.id64) {
		queue->in_flight -= queue->in_flight > 0;
		return;
	}
	while (at < queue->in_flight && queue->wr_ids[at] != wr_id)
		at++;
	if (at == queue->in_flight)
		FAIL("wr_id %lu is not in flight on that queue", wr_id);
	queue->wr_ids[at] = queue->wr_ids[--queue->in_flight];
}

/* This and poll_session() return whether the CQ may hold more entries. */
static bool poll_plain(void)
{
	struct ibv_wc wcs[8];
	int polled = ibv_poll_cq(ibv_cq_ex_to_cq(cq), ARRAY_SIZE(wcs), wcs);

	CHECK(polled >= 0 || polled == -EINVAL);
	refused += polled < 0;
	for (int i = 0; i < polled; i++)
		account_for(wcs[i].qp_num, wcs[i].opcode, wcs[i].wr_id);
	return polled;
}

static bool poll_session(void)
{
	struct efadv_cq *efa = efadv_cq_from_ibv_cq_ex(cq);
	int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
	union ibv_gid gid;

	for (bool open = !error; open && error != ENOENT; error = ibv_next_poll(cq)) {
		refused += error != 0;
		/* The readers must be safe even on an entry that was refused. */
		ibv_wc_read_byte_len(cq);
		efadv_wc_read_sgid(efa, &gid);
		if (!error)
			account_for(ibv_wc_read_qp_num(cq), ibv_wc_read_opcode(cq), cq->wr_id);
	}
	ibv_end_poll(cq);
	CHECK(error == ENOENT || error == EINVAL);
	refused += error == EINVAL;
	return error == EINVAL;
}

static void drain(void)
{
	for (unsigned polls = 0; (one_in(2) ? poll_plain : poll_session)(); polls++)
		CHECK(polls <= ring.depth * ring.sub_cqs);
}

static void invent_entry(uint8_t *entry)
{
	struct qp *qp = &qps[below(QPS)];
	bool is_send = one_in(2);
	uint16_t qp_num = qp->verbs->qp_num ^ (one_in(8) ? 1 << below(16) : 0);
	uint16_t id = (is_send ? &qp->send : &qp->recv)->recent_ids[below(MAX_DEPTH)];

	random_bytes(entry, CQE_BYTES);
	written++;
	if (one_in(8))
		return;
	id ^= one_in(3) ? 1 << below(16) : 0;
	memcpy(entry + 4, &qp_num, sizeof(qp_num));
	if (!one_in(8))
		memcpy(entry, &id, sizeof(id));
	if (!one_in(8))
		entry[FLAGS] = (entry[FLAGS] & ~QUEUE_MASK) |
			       (is_send ? PUPPET_SEND_QUEUE : PUPPET_RECV_QUEUE) << QUEUE_SHIFT;
}

static void reset(struct qp *qp)
{
	CHECK_OK(move_qp(qp->verbs, IBV_QPS_RESET));
	puppet_qp_reset(&qp->puppet);
	qp->send.in_flight = qp->recv.in_flight = 0;
	ready_qp(qp->verbs);
}

static void take_step(void)
{
	uint8_t entry[CQE_BYTES];

	for (int left = below(CQ_DEPTH + 1); left; left--) {
		invent_entry(entry);
		puppet_write_raw(&ring, below(ring.sub_cqs), entry);
	}
	if (one_in(100))
		reset(&qps[below(QPS)]);
	/* Queues are refilled only half the time, so that they also run empty. */
	if (one_in(2))
		fill(&qps[below(QPS)]);
	drain();
}

/* Even the phase bits are arbitrary here, so puppet_write_cqe() cannot be used on this CQ afterwards. */
static void scribble(void)
{
	for (size_t at = 0; at < (size_t)ring.depth * ring.sub_cqs; at++)
		invent_entry(ring.ring + at * CQE_BYTES);
	if (one_in(10))
		reset(&qps[below(QPS)]);
	drain();
	fill(&qps[below(QPS)]);
}

static void create_qp(struct qp *qp, struct ibv_pd *pd)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), between(1, 16), OPS_ALL);

	/* Three SGEs give a depth that is not a power of two. */
	attr.cap.max_recv_sge = between(1, 3);
	*qp = (struct qp){ .verbs = make_qp(&attr) };
	qp->send.depth = attr.cap.max_send_wr;
	qp->recv.depth = attr.cap.max_recv_wr;
	CHECK(qp->send.depth <= MAX_DEPTH && qp->recv.depth <= MAX_DEPTH);
	CHECK_OK(puppet_qp_attach(&qp->puppet, qp->verbs));
}

static void play_round(struct ibv_pd *pd, unsigned sub_cqs)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = CQ_DEPTH, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID };

	cq = MUST(efadv_create_cq(pd->context, &attr, &efa, sizeof(efa)));
	CHECK_OK(puppet_cq_attach(&ring, ibv_cq_ex_to_cq(cq), sub_cqs));
	for (int i = 0; i < QPS; i++)
		create_qp(&qps[i], pd);
	for (int step = 0; step < STEPS; step++)
		take_step();
	for (int step = 0; step < STEPS / 10; step++)
		scribble();
	for (int i = 0; i < QPS; i++)
		CHECK_OK(ibv_destroy_qp(qps[i].verbs));
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}

void lie_in_completions(unsigned sub_cqs, long rounds)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));

	ah = make_ah(pd);
	while (rounds--)
		play_round(pd, sub_cqs);
	CHECK(believed && refused);
	printf("%ld invented completions\n", written);
	CHECK_OK(ibv_destroy_ah(ah));
	CHECK_OK(ibv_dealloc_pd(pd));
	CHECK_OK(ibv_close_device(context));
}
