/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Runs a timed loop round after round, with the device's work and every check between the rounds. */
#include "floor.h"
#include "measure.h"
#include "requests.h"

static void before_round(struct rig *rig, const struct loop *loop)
{
	rig_start_round(rig, loop->batch);
	if (loop->kind == POLLS_SENDS) {
		rig_post(rig, PUPPET_SEND_QUEUE);
		rig_complete_sends(rig, PUPPET_OP_SEND, 0);
	} else if (loop->kind == POLLS_RECVS) {
		rig_post(rig, PUPPET_RECV_QUEUE);
		rig_complete_recvs(rig);
	}
}

static void after_round(struct rig *rig, const struct loop *loop)
{
	switch (loop->kind) {
	case POSTS_SEND_LISTS:
	case POSTS_SENDS:
		rig_complete_sends(rig, PUPPET_OP_SEND, loop->inline_bytes);
		rig_drain(rig);
		rig_check(rig, IBV_WC_SEND, loop->kind == POSTS_SENDS ? ROUND : MAX_BATCH);
		break;
	case POSTS_WRITES:
		rig_complete_sends(rig, PUPPET_OP_RDMA_WRITE, 0);
		rig_drain(rig);
		rig_check(rig, IBV_WC_RDMA_WRITE, ROUND);
		break;
	case POSTS_RECV_LISTS:
		rig_complete_recvs(rig);
		rig_drain(rig);
		rig_check(rig, IBV_WC_RECV, MAX_BATCH);
		break;
	case POLLS_SENDS:
		rig_check(rig, IBV_WC_SEND, ROUND);
		break;
	case POLLS_RECVS:
		rig_check(rig, IBV_WC_RECV, ROUND);
		break;
	case POLLS_NOTHING:
	case READS_COUNTER:
		break;
	}
}

static void add_counter(struct rig *rig)
{
	struct ibv_comp_cntr_init_attr attr = { .type = IBV_COMP_CNTR_TYPE_WRS };

	REQUIRE(rig->counter = ibv_create_comp_cntr(rig->device->context, &attr));
	REQUIRE(!ibv_set_comp_cntr(rig->counter, COUNTER_VALUE));
}

void time_loop(const struct device *device, const struct loop *loop, struct rig_shape shape,
	       unsigned rounds)
{
	/* Moves the heap about, so that no result rests on one lucky placement of the queues. */
	void *volatile padding = malloc(rand() % 8192);
	struct rig *rig = rig_create(device, shape);
	struct sample sample = { .operations = ROUND };

	if (loop->kind == READS_COUNTER)
		add_counter(rig);
	while (sample.rounds < rounds) {
		before_round(rig, loop);
		run_round(&sample, loop->run, rig);
		after_round(rig, loop);
	}
	rig_destroy(rig);
	free(padding);
	answer_time(&sample);
}

void time_floor(const struct device *device, const struct loop *loop, struct rig_shape shape,
		unsigned rounds)
{
	struct floor_queues floor = floor_queues(loop, shape.thread_domain);
	struct rig rig = { .device = device, .qp = floor.qp, .cq = floor.cq };
	struct sample sample = { .operations = ROUND };

	REQUIRE(loop->kind != READS_COUNTER);
	rig_start_round(&rig, loop->batch);
	while (sample.rounds < rounds)
		run_round(&sample, loop->run, &rig);
	answer_time(&sample);
}
