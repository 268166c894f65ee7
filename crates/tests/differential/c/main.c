// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Makes a seeded sequence of calls, valid and invalid, plays the device, and prints all that either
 * side can observe. Two providers that behave alike give the same transcript.
 *
 * Usage: differential SEED CALLS SUB_CQS mixed|endurance [SABOTAGE]
 */
#include <sys/mman.h>

#include "mappings.h"
#include "tap.h"
#include "world.h"

struct world world;

static void step_traffic(void)
{
	struct qp *qp = any_qp();

	if (!qp)
		return;
	struct queue *queue = one_in(2) ? &qp->send : &qp->recv;

	switch (below(10)) {
	case 0:
		return post_sends(qp);
	case 1:
		return (world.endurance && !one_in(8) ? post_sends : post_session)(qp);
	case 2:
	case 3:
		return post_recvs(qp);
	case 4:
	case 5:
	case 6:
		if (one_in(4))
			device_write_unsolicited(qp);
		return device_complete(queue);
	default:
		return poll_any_way(queue->cq);
	}
}

/* The CQ is picked directly, and not through a QP, so that one whose QPs have all gone is polled too. */
static void step_poll(void)
{
	struct cq *cq = ANY(world.cqs);

	if (cq)
		poll_any_way(cq);
}

/* Makes a QP write its own WQEs. The provider's index falls behind, so the verbs cannot post there again. */
static void step_take_over_ring(void)
{
	struct qp *qp = world.qps[between(world.endurance, QPS - 1)];

	if (qp && qp->puppet.id64)
		qp->posts_directly = true;
}

static const struct {
	unsigned weight;
	void (*step)(void);
} steps[] = {
	{ 1800, step_traffic }, { 100, step_poll },	  { 30, step_notify }, { 16, step_qp },
	{ 16, step_modify_qp }, { 8, step_cq },		  { 8, step_query },   { 4, step_pd },
	{ 2, step_td },		{ 3, step_mr },		  { 3, step_ah },      { 3, step_counter },
	{ 7, step_use_counter }, { 60, device_complete_late }, { 2, step_take_over_ring },
};

static void take_step(void)
{
	unsigned total = 0, choice;

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		total += steps[i].weight;
	choice = below(total);
	for (size_t i = 0;; choice -= steps[i++].weight)
		if (choice < steps[i].weight)
			return steps[i].step();
}

static void set_up(void)
{
	world.dmabuf = memfd_create("arena", 0);
	CHECK_OK(ftruncate(world.dmabuf, ARENA_BYTES));
	CHECK(mmap(ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE,
		   world.dmabuf, 0) == ARENA);
	world.context = open_device();
	CHECK_OK(ibv_query_device(world.context, &world.device));
	CHECK_OK(efadv_query_device(world.context, &world.efa, sizeof(world.efa)));
	world.channel = MUST(ibv_create_comp_channel(world.context));
	world.pds[0] = MUST(ibv_alloc_pd(world.context));
	world.ahs[0] = make_ah(world.pds[0]);
}

static void populate(void)
{
	for (int i = 0; i < 3; i++)
		step_td();
	for (int i = 0; i < 3; i++)
		step_pd();
	for (int turn = 0; turn < 20 * CQS; turn++)
		if (!world.cqs[turn % CQS])
			create_cq(turn % CQS);
	for (int turn = 0; turn < 20 * QPS; turn++)
		if (!world.qps[turn % QPS])
			create_qp(turn % QPS);
}

static void tear_down(void)
{
	for (int place = 0; place < QPS; place++)
		if (world.qps[place])
			destroy_qp(place);
	for (int place = 0; place < CQS; place++)
		if (world.cqs[place])
			destroy_cq(place);
	destroy_domains();
	CHECK_OK(STATUS(ibv_destroy_comp_channel(world.channel)));
	CHECK_OK(STATUS(ibv_close_device(world.context)));
	CHECK_EQ(tap.kernel_objects, 0);
	CHECK_EQ(mappings.count, 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 5 || argc == 6);
	uint64_t calls = strtoull(argv[2], NULL, 0);

	seed_random(strtoull(argv[1], NULL, 0));
	world.sub_cqs = atoi(argv[3]);
	world.endurance = !strcmp(argv[4], "endurance");
	start_recording();
	record_kernel();
	set_up();
	if (argc == 6)
		sabotage(argv[5]);
	populate();
	while (calls_made < calls)
		take_step();
	tear_down();
	note_tallies();
	return 0;
}
