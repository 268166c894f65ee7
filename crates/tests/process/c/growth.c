/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Counts the provider's instructions for each call, in a context that holds many objects. */
#include "rig.h"
#include "scheduler.h"

enum { BATCH = 16, ROUNDS = 2, MAX_STOPS = 1 << 20 };

static struct rig shared, *qps, *chosen;
static struct ibv_cq *spare_cq;
static size_t qp_count, next;

static size_t instructions(void (*run)(void *))
{
	static struct stop stops[MAX_STOPS];

	return list_stops(&(struct strand){ .run = run }, stops, MAX_STOPS);
}

/* An odd stride visits each QP once in a lap, and in another order than that of their numbers. */
static struct rig *next_qp(void)
{
	next = (next + 37) % qp_count;
	return &qps[next];
}

static struct rig *batch[BATCH];

static void post_batch(void *unused)
{
	(void)unused;
	for (int i = 0; i < BATCH; i++) {
		batch[i] = next_qp();
		CHECK_OK(i % 2 ? rig_recv(batch[i], i) : rig_send(batch[i], i));
	}
}

static void complete_batch(void)
{
	for (int i = 0; i < BATCH; i++)
		nic_write(&shared, i % 2 ? nic_take_recv(batch[i]) : nic_take_send(batch[i]));
}

/* libfabric polls so: one session for each completion, with its usual readers. */
static void poll_batch(void *unused)
{
	(void)unused;
	for (int i = 0; i < BATCH; i++)
		rig_expect(&shared, i);
}

static void destroy_qp(void *unused)
{
	(void)unused;
	rig_destroy_qp(chosen);
}

static void create_qp(void *unused)
{
	(void)unused;
	rig_add_qp(chosen, qp_attr(shared.pd, shared.cq, BATCH, OPS_SEND), NULL);
}

static void reset_qp(void *unused)
{
	(void)unused;
	rig_reset_qp(chosen);
}

static void create_cq(void *unused)
{
	(void)unused;
	spare_cq = MUST(ibv_create_cq(shared.context, BATCH, NULL, NULL, 0));
}

static void destroy_cq(void *unused)
{
	(void)unused;
	CHECK_OK(ibv_destroy_cq(spare_cq));
}

static void start(void)
{
	variant = (struct variant){ .thread_domain = setting("thread_domain"), .extended = setting("extended") };
	shared = rig_open();
	qp_count = setting("qps");
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&shared, 2 * qp_count);

	rig_replace_cq(&shared, MUST(ibv_create_cq_ex(shared.context, &attr)));
	qps = MUST(calloc(qp_count, sizeof(*qps)));
	for (chosen = qps; chosen < qps + qp_count; chosen++) {
		*chosen = shared;
		create_qp(NULL);
		if ((chosen - qps) % BATCH == 0)
			create_cq(NULL);
	}
	/* A lap uses one queue of each QP. After a shift by one, the next lap uses the other. */
	for (int lap = 0; lap < 2; lap++, next_qp()) {
		for (size_t done = 0; done < qp_count; done += BATCH) {
			post_batch(NULL);
			complete_batch();
			poll_batch(NULL);
		}
	}
	scheduler_start();
}

/* Prints the mean cost of a request's post and of its poll. Before each batch, `change` may replace or reset a QP. */
static void count_traffic(const char *name, void (*change)(void))
{
	size_t posts = 0, polls = 0;

	for (int round = 0; round < ROUNDS; round++) {
		/* The QP that changes is the batch's first. */
		size_t last = next;

		chosen = next_qp();
		next = last;
		change();
		posts += instructions(post_batch);
		complete_batch();
		polls += instructions(poll_batch);
	}
	printf("post%s %zu\npoll%s %zu\n", name, posts / ROUNDS / BATCH, name, polls / ROUNDS / BATCH);
}

static void change_nothing(void)
{
}

static void replace_one(void)
{
	destroy_qp(NULL);
	create_qp(NULL);
}

static void reset_one(void)
{
	reset_qp(NULL);
}

/* A job that ends often leaves an entry of each QP unread, and then resets or replaces them all. */
static void count_with_a_backlog(void)
{
	for (size_t done = 0; done < qp_count; done += BATCH) {
		post_batch(NULL);
		complete_batch();
	}
	/* One call may pay for looking at the entries, but not each. */
	chosen = next_qp();
	reset_qp(NULL);
	chosen = next_qp();
	printf("reset_qp_with_a_backlog %zu\n", instructions(reset_qp));
	destroy_qp(NULL);
	printf("create_qp_with_a_backlog %zu\n", instructions(create_qp));
}

/* Prints `CALL INSTRUCTIONS` for each call. */
CASE(count)
{
	start();
	count_traffic("", change_nothing);
	count_traffic("_as_qps_are_replaced", replace_one);
	count_traffic("_as_qps_are_reset", reset_one);
	printf("reset_qp %zu\n", instructions(reset_qp));
	printf("destroy_qp %zu\n", instructions(destroy_qp));
	printf("create_qp %zu\n", instructions(create_qp));
	printf("destroy_cq %zu\n", instructions(destroy_cq));
	printf("create_cq %zu\n", instructions(create_cq));
	count_with_a_backlog();
}
