// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Posters, pollers and churners on shared CQs. The posters share a few QPs, and each of their
 * requests must be seen exactly once. The churners create, reset and destroy QPs, leaving stale
 * completions behind. Whoever has posted also plays the NIC.
 *
 * Usage: threads REQUESTS SUB_CQS
 */
#include <pthread.h>
#include <stdatomic.h>

#include "harness.h"
#include "puppet.h"
#include "random.h"

enum { POSTERS = 3, POLLERS = 3, CHURNERS = 2, CQS = 2, SHARED_QPS = 4 };
enum { SHARED_DEPTH = 1024, CQ_DEPTH = 16384, MAX_CHAIN = 32, CHURN_CHAIN = 8, MIN_CHURN = 20 };

/* A wr_id encodes the thread that posted it, and the queue on which it must complete. */
union label {
	uint64_t wr_id;
	struct {
		uint64_t serial : 44, qp_num : 16, is_recv : 1, churner : 3;
	};
};

static struct cq {
	struct ibv_cq_ex *verbs;
	struct puppet_cq puppet;
	pthread_mutex_t device;
} cqs[CQS];

static struct qp {
	struct ibv_qp *verbs;
	struct puppet_qp puppet;
	struct cq *send_cq, *recv_cq;
	pthread_mutex_t device;
} shared_qps[SHARED_QPS];

static struct ibv_pd *pd;
static struct ibv_ah *ah;
static unsigned sub_cqs;
static uint64_t requests;

/* Every access to these is relaxed, so that the test adds no ordering that the provider lacks. */
#define LOAD(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)
#define ADD(word, amount) atomic_fetch_add_explicit(&(word), amount, memory_order_relaxed)
static _Atomic uint64_t claimed, completed, stale, lives;
/* There is a bit for each request of the posters, then for each churner's last few thousand. */
static _Atomic uint64_t *seen[1 + CHURNERS];
static _Atomic int churners_left = CHURNERS;
enum { CHURN_SERIALS = 1 << 16 };

/* ThreadSanitizer must not see the NIC, which shares no lock with the provider. */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *, int), AnnotateIgnoreReadsEnd(const char *, int);
void AnnotateIgnoreSyncBegin(const char *, int), AnnotateIgnoreSyncEnd(const char *, int);
#define HIDE(edge) (AnnotateIgnoreReads##edge("", 0), AnnotateIgnoreSync##edge("", 0))
#else
#define HIDE(edge) ((void)0)
#endif

/* The requests complete in reverse order, spread over all sub-CQs. */
static void write_completions(struct cq *cq, const struct puppet_cqe *cqes, int count)
{
	pthread_mutex_lock(&cq->device);
	while (count--)
		puppet_write_cqe(&cq->puppet, count % sub_cqs, &cqes[count]);
	pthread_mutex_unlock(&cq->device);
}

static void play_nic(struct qp *qp)
{
	struct puppet_cqe cqes[MAX_CHAIN];
	struct puppet_send send;
	struct puppet_recv recv;
	int sends, recvs;

	HIDE(Begin);
	pthread_mutex_lock(&qp->device);
	do {
		for (sends = 0; sends < MAX_CHAIN && puppet_take_send(&qp->puppet, &send); sends++) {
			CHECK(send.phase_ok);
			cqes[sends] = puppet_send_cqe(&qp->puppet, &send);
		}
		write_completions(qp->send_cq, cqes, sends);
		for (recvs = 0; recvs < MAX_CHAIN && puppet_take_recv(&qp->puppet, &recv); recvs++)
			cqes[recvs] = puppet_recv_cqe(&qp->puppet, &recv, 0);
		write_completions(qp->recv_cq, cqes, recvs);
	} while (sends == MAX_CHAIN || recvs == MAX_CHAIN);
	pthread_mutex_unlock(&qp->device);
	HIDE(End);
}

/* Each of these three posts requests from `first` on, and returns how many the queue took. */
static int post_send_list(struct qp *qp, union label first, int count)
{
	struct ibv_send_wr wrs[MAX_CHAIN], *bad;

	for (int i = 0; i < count; i++)
		wrs[i] = (struct ibv_send_wr){
			.wr_id = first.wr_id + i,
			.next = i + 1 < count ? &wrs[i + 1] : NULL,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
			.wr.ud.ah = ah,
		};
	int error = ibv_post_send(qp->verbs, wrs, &bad);

	CHECK(!error || error == ENOMEM);
	return error ? bad - wrs : count;
}

static int post_session(struct qp *qp, union label first, int count)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp->verbs);

	ibv_wr_start(ex);
	for (int i = 0; i < count; i++) {
		ex->wr_id = first.wr_id + i;
		ex->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(ex, 0, 0);
		ibv_wr_set_sge(ex, 0, 0, 0);
		ibv_wr_set_ud_addr(ex, ah, 0, 0);
	}
	if (one_in(16)) {
		ibv_wr_abort(ex);
		return 0;
	}
	int error = ibv_wr_complete(ex);

	CHECK(!error || error == ENOMEM);
	return error ? 0 : count;
}

static int post_recv_list(struct qp *qp, union label first, int count)
{
	struct ibv_recv_wr wrs[MAX_CHAIN], *bad;
	struct ibv_sge sges[2] = { 0 };

	first.is_recv = true;
	for (int i = 0; i < count; i++)
		wrs[i] = (struct ibv_recv_wr){ first.wr_id + i, i + 1 < count ? &wrs[i + 1] : NULL, sges,
					       1 + i % 2 };
	int error = ibv_post_recv(qp->verbs, wrs, &bad);

	CHECK(!error || error == ENOMEM);
	return error ? bad - wrs : count;
}

static int (*const posts[])(struct qp *, union label, int) = { post_send_list, post_session,
							       post_recv_list };

/* The thread sleeps, because with more threads than cores a yield can keep a lock's holder waiting. */
static void idle(void)
{
	usleep(1);
}

static void *poster(void *seed)
{
	uint64_t serial;

	seed_random((uintptr_t)seed);
	while ((serial = ADD(claimed, MAX_CHAIN)) < requests) {
		uint64_t end = serial + MAX_CHAIN < requests ? serial + MAX_CHAIN : requests;

		for (int refusals = 0; serial < end;) {
			struct qp *qp = &shared_qps[below(SHARED_QPS)];
			union label first = { .serial = serial, .qp_num = qp->verbs->qp_num };
			int taken = posts[below(3)](qp, first, between(1, end - serial));

			play_nic(qp);
			serial += taken;
			if (!taken && ++refusals % 4 == 0)
				idle();
		}
	}
	return NULL;
}

static _Atomic uint64_t *word_of(unsigned churner, uint64_t serial)
{
	return &seen[churner][(churner ? serial % CHURN_SERIALS : serial) / 64];
}

static void see(uint64_t wr_id, uint32_t qp_num, enum ibv_wc_opcode opcode, enum ibv_wc_status status)
{
	union label label = { wr_id };
	uint64_t bit = UINT64_C(1) << label.serial % 64;

	CHECK_EQ(status, IBV_WC_SUCCESS);
	CHECK_EQ(label.qp_num, qp_num);
	CHECK_EQ(label.is_recv, opcode == IBV_WC_RECV);
	CHECK(label.churner ? label.churner <= CHURNERS : label.serial < requests);
	if (atomic_fetch_or_explicit(word_of(label.churner, label.serial), bit, memory_order_relaxed) & bit)
		FAIL("wr_id %#lx was seen twice", wr_id);
	if (!label.churner && (ADD(completed, 1) + 1) % 10000000 == 0)
		fprintf(stderr, "%lu requests seen\n", LOAD(completed));
}

/* Each of these two returns whether it found anything. */
static bool poll_plain(struct ibv_cq_ex *cq)
{
	struct ibv_wc wcs[2 * MAX_CHAIN];
	int polled = ibv_poll_cq(ibv_cq_ex_to_cq(cq), between(1, ARRAY_SIZE(wcs)), wcs);

	CHECK(polled >= 0 || polled == -EINVAL);
	if (polled < 0)
		ADD(stale, 1);
	for (int i = 0; i < polled; i++)
		see(wcs[i].wr_id, wcs[i].qp_num, wcs[i].opcode, wcs[i].status);
	return polled;
}

static bool poll_session(struct ibv_cq_ex *cq)
{
	int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });

	if (error)
		return error != ENOENT;
	for (int left = below(2 * MAX_CHAIN); error != ENOENT; error = ibv_next_poll(cq)) {
		if (error)
			ADD(stale, 1);
		else
			see(cq->wr_id, ibv_wc_read_qp_num(cq), ibv_wc_read_opcode(cq), cq->status);
		if (!left--)
			break;
	}
	ibv_end_poll(cq);
	return true;
}

static void *poller(void *seed)
{
	double since = seconds_now();

	seed_random((uintptr_t)seed);
	for (uint64_t before = 0; LOAD(churners_left) || LOAD(completed) < requests;) {
		bool found = false;

		for (int i = 0; i < CQS; i++)
			found |= (one_in(2) ? poll_plain : poll_session)(cqs[i].verbs);
		if (one_in(64))
			CHECK_OK(ibv_req_notify_cq(ibv_cq_ex_to_cq(cqs[below(CQS)].verbs), 0));
		if (found)
			continue;
		if (before != LOAD(completed) + LOAD(lives))
			since = seconds_now();
		before = LOAD(completed) + LOAD(lives);
		pause_at(__FILE__, __LINE__, "a request that was lost", since);
	}
	return NULL;
}

static void create_qp(struct qp *qp, uint32_t depth, unsigned send_cq, unsigned recv_cq)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cqs[send_cq].verbs), depth, OPS_ALL);

	attr.recv_cq = ibv_cq_ex_to_cq(cqs[recv_cq].verbs);
	*qp = (struct qp){ make_qp(&attr), .send_cq = &cqs[send_cq], .recv_cq = &cqs[recv_cq],
			   .device = PTHREAD_MUTEX_INITIALIZER };
	CHECK_OK(puppet_qp_attach(&qp->puppet, qp->verbs));
}

/* Posts to both queues, and so to each sub-CQ of both CQs. Returns the element of `seen` with their bits. */
static _Atomic uint64_t *post_and_complete(struct qp *qp, union label *next)
{
	_Atomic uint64_t *word = word_of(next->churner, next->serial);
	union label recvs;

	next->qp_num = qp->verbs->qp_num;
	recvs.wr_id = next->wr_id + CHURN_CHAIN;
	STORE(*word, 0);
	CHECK_EQ(post_send_list(qp, *next, CHURN_CHAIN), CHURN_CHAIN);
	CHECK_EQ(post_recv_list(qp, recvs, CHURN_CHAIN), CHURN_CHAIN);
	play_nic(qp);
	next->serial += 64;
	return word;
}

/* A QP's first requests must all be seen. Its last ones may go stale. */
static void live_one_life(struct qp *qp, union label *next)
{
	_Atomic uint64_t *word = post_and_complete(qp, next);

	WAIT_UNTIL(LOAD(*word) == (1 << 2 * CHURN_CHAIN) - 1);
	post_and_complete(qp, next);
	ADD(lives, 1);
}

static void *churner(void *number)
{
	union label next = { .churner = (uintptr_t)number };
	struct qp qp;

	seed_random((uintptr_t)number);
	for (int round = 0; round < MIN_CHURN || LOAD(completed) < requests; round++) {
		unsigned send_cq = below(CQS);

		create_qp(&qp, between(2 * CHURN_CHAIN, 100), send_cq, (send_cq + 1) % CQS);
		live_one_life(&qp, &next);
		while (one_in(2)) {
			CHECK_OK(move_qp(qp.verbs, IBV_QPS_RESET));
			puppet_qp_reset(&qp.puppet);
			ready_qp(qp.verbs);
			live_one_life(&qp, &next);
		}
		CHECK_OK(ibv_destroy_qp(qp.verbs));
	}
	ADD(churners_left, -1);
	return NULL;
}

static void run_threads(void)
{
	pthread_t threads[CHURNERS + POSTERS + POLLERS];

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		void *(*role)(void *) = i < CHURNERS ? churner : i < CHURNERS + POSTERS ? poster : poller;

		CHECK_OK(pthread_create(&threads[i], NULL, role, (void *)(i + 1)));
	}
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		CHECK_OK(pthread_join(threads[i], NULL));
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	struct ibv_context *context = open_device();
	uint64_t distinct = 0;

	requests = strtoull(argv[1], NULL, 0);
	sub_cqs = atoi(argv[2]);
	for (size_t i = 0; i < ARRAY_SIZE(seen); i++)
		seen[i] = MUST(calloc((i ? CHURN_SERIALS : requests) / 64 + 1, sizeof(uint64_t)));
	pd = MUST(ibv_alloc_pd(context));
	ah = make_ah(pd);
	for (int i = 0; i < CQS; i++) {
		cqs[i] = (struct cq){ make_cq(context, CQ_DEPTH), .device = PTHREAD_MUTEX_INITIALIZER };
		CHECK_OK(puppet_cq_attach(&cqs[i].puppet, ibv_cq_ex_to_cq(cqs[i].verbs), sub_cqs));
	}
	for (int i = 0; i < SHARED_QPS; i++)
		create_qp(&shared_qps[i], SHARED_DEPTH, i % CQS, i / CQS % CQS);

	run_threads();

	for (uint64_t serial = 0; serial < requests; serial += 64)
		distinct += __builtin_popcountll(LOAD(*word_of(0, serial)));
	CHECK_EQ(distinct, requests);
	printf("%lu requests seen exactly once\n%lu lives of churned QPs\n%lu stale completions\n",
	       distinct, LOAD(lives), LOAD(stale));
	for (int i = 0; i < SHARED_QPS; i++)
		CHECK_OK(ibv_destroy_qp(shared_qps[i].verbs));
	for (int i = 0; i < CQS; i++)
		CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cqs[i].verbs)));
	CHECK_OK(ibv_destroy_ah(ah));
	CHECK_OK(ibv_dealloc_pd(pd));
	CHECK_OK(ibv_close_device(context));
	return 0;
}
