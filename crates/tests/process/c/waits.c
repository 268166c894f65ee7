/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Finds which calls wait for which. One is stopped at each instruction in turn while another runs,
 * as a signal handler or a realtime thread would stop it. A child of fork() would wait for ever.
 */
#include <dlfcn.h>
#include <sys/wait.h>

#include "rig.h"
#include "scheduler.h"

enum { MAX_STOPS = 1 << 14 };

/* Each of the two calls has objects of its own, but both have one context and one CQ. */
struct side {
	struct rig rig, spare;
};

static struct rig shared;
static struct side sides[2];

static void open_spare_context(struct side *side)
{
	side->spare.context = MUST(ibv_open_device(shared.context->device));
}

static void close_spare_context(struct side *side)
{
	CHECK_OK(ibv_close_device(side->spare.context));
}

static void create_spare_cq(struct side *side)
{
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&shared, 8);

	side->spare.cqx = MUST(ibv_create_cq_ex(side->rig.context, &attr));
}

static void destroy_spare_cq(struct side *side)
{
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(side->spare.cqx)));
}

static void create_spare_qp(struct side *side)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(shared.pd, shared.cq, 8, OPS_SEND);

	side->spare.qp = MUST(try_qp(&attr));
}

static void destroy_spare_qp(struct side *side)
{
	rig_destroy_qp(&side->spare);
}

static void reset_spare_qp(struct side *side)
{
	CHECK_OK(move_qp(side->spare.qp, IBV_QPS_RESET));
}

static void use_other_objects(struct side *side)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(side->rig.context));

	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, shared.memory, 64, 0))));
	CHECK_OK(ibv_destroy_ah(make_ah(pd)));
	CHECK_OK(ibv_dealloc_pd(pd));
}

static void post(struct side *side)
{
	CHECK_OK(rig_send(&side->rig, 1));
	CHECK_OK(rig_recv(&side->rig, 2));
}

static void complete(struct side *side)
{
	nic_write(&shared, nic_take_send(&side->rig));
	nic_write(&shared, nic_take_recv(&side->rig));
}

static void post_and_complete(struct side *side)
{
	post(side);
	complete(side);
}

static void poll_all(struct side *side)
{
	struct ibv_wc wc;

	CHECK_OK(ibv_req_notify_cq(shared.cq, 0));
	while (!rig_poll(&side->rig, &wc))
		;
}

static void complete_and_poll(struct side *side)
{
	complete(side);
	poll_all(side);
}

static void fork_a_child(struct side *side)
{
	pid_t child = fork();

	(void)side;
	if (!child)
		_exit(0);
	CHECK_EQ(waitpid(child, NULL, 0), child);
}

static const struct call {
	const char *name;
	/* The first and the last may be NULL, and run while nothing is stopped. */
	void (*before)(struct side *), (*run)(struct side *), (*after)(struct side *);
} calls[] = {
	{ "open_device", NULL, open_spare_context, close_spare_context },
	{ "close_device", open_spare_context, close_spare_context, NULL },
	{ "create_cq", NULL, create_spare_cq, destroy_spare_cq },
	{ "destroy_cq", create_spare_cq, destroy_spare_cq, NULL },
	{ "create_qp", NULL, create_spare_qp, destroy_spare_qp },
	{ "destroy_qp", create_spare_qp, destroy_spare_qp, NULL },
	{ "reset_qp", create_spare_qp, reset_spare_qp, destroy_spare_qp },
	{ "other_objects", NULL, use_other_objects, NULL },
	{ "post", NULL, post, complete_and_poll },
	{ "poll", post_and_complete, poll_all, NULL },
	{ "fork", NULL, fork_a_child, NULL },
};

static void run_if_any(void (*function)(struct side *), struct side *side)
{
	if (function)
		function(side);
}

struct turn {
	const struct call *call;
	struct side *side;
};

static void take_turn(void *argument)
{
	const struct turn *turn = argument;

	turn->call->run(turn->side);
}

static bool waits_at(const struct call *stopped, const struct stop *stop, const struct call *rival)
{
	struct strand first = { .run = take_turn, .argument = &(struct turn){ stopped, &sides[0] }, .stop = stop };
	struct strand second = { .run = take_turn, .argument = &(struct turn){ rival, &sides[1] } };

	run_if_any(stopped->before, &sides[0]);
	run_if_any(rival->before, &sides[1]);
	interleave(&first, &second);
	run_if_any(stopped->after, &sides[0]);
	run_if_any(rival->after, &sides[1]);
	return second.waited;
}

/* Whether the instruction can take a lock: on x86-64 it has the `lock` prefix, is an `xchg`, or is an indirect call or jump. */
static bool may_lock(const uint8_t *instruction)
{
	while (*instruction == 0x66 || (*instruction & 0xf0) == 0x40)
		instruction++;
	if (*instruction == 0xff)
		return (instruction[1] & 0x38) == 0x10 || (instruction[1] & 0x38) == 0x20;
	return *instruction == 0xf0 || *instruction == 0x86 || *instruction == 0x87;
}

/* Lists the moments at which the call may just have taken a lock. */
static size_t list_moments(const struct call *call, struct stop *stops)
{
	Dl_info provider;
	size_t kept = 0;
	bool after_a_lock = false;

	CHECK(dladdr(shared.context->ops.poll_cq, &provider));
	run_if_any(call->before, &sides[0]);
	size_t count = list_stops(&(struct strand){ .run = take_turn, .argument = &(struct turn){ call, &sides[0] } },
				  stops, MAX_STOPS);

	run_if_any(call->after, &sides[0]);
	for (size_t i = 0; i < count; i++) {
		if (after_a_lock && stops[i].pass < 4)
			stops[kept++] = stops[i];
		after_a_lock = may_lock((uint8_t *)provider.dli_fbase + stops[i].offset);
	}
	return kept;
}

/* Prints `RIVAL STOPPED` for each pair in which the rival can wait. */
CASE(list)
{
	static struct stop stops[MAX_STOPS];

	variant = (struct variant){ .thread_domain = setting("thread_domain"), .extended = setting("extended") };
	shared = rig_open();
	for (int i = 0; i < 2; i++) {
		sides[i].rig = shared;
		rig_add_qp(&sides[i].rig, rig_qp_attr(&shared, 8), NULL);
	}
	scheduler_start();
	for (const struct call *stopped = calls; stopped->run != fork_a_child; stopped++) {
		size_t count = list_moments(stopped, stops);

		for (const struct call *rival = calls; rival < calls + ARRAY_SIZE(calls); rival++) {
			bool both_poll = stopped->run == poll_all && rival->run == poll_all, waits = false;

			/* A thread domain's owner promises that its polls never overlap. */
			for (size_t i = 0; i < count && !waits && !(both_poll && variant.thread_domain); i++)
				waits = waits_at(stopped, &stops[i], rival);
			if (waits)
				printf("%s %s\n", rival->name, stopped->name);
		}
	}
}
