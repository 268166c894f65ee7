/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Runs a timed loop round after round, with the NIC's work and every check between the rounds. */
#include "floor.h"
#include "measure.h"
#include "requests.h"

static void deliver(struct rig *rig, const struct loop *loop, unsigned count, bool cold)
{
	post_requests(rig, loop->traffic, count);
	complete_requests(rig, loop->traffic, count);
	if (cold)
		evict_completions(rig);
}

static struct expected expect(const struct loop *loop, unsigned count)
{
	return (struct expected){
		.traffic = loop->traffic,
		.count = count,
		.distinct_ids = loop->kind == POSTS_LISTS ? MAX_BATCH : count,
		.has_qp_num = loop->reader != PLAIN_FIELDS,
	};
}

static void add_counter(struct rig *rig)
{
	struct ibv_comp_cntr_init_attr attr = { .type = IBV_COMP_CNTR_TYPE_WRS };

	REQUIRE(rig->counter = ibv_create_comp_cntr(rig->device->context, &attr));
	REQUIRE(!ibv_set_comp_cntr(rig->counter, COUNTER_VALUE));
}

static void time_one_cq(const struct device *device, const struct job *job)
{
	const struct loop *loop = job->loop;
	bool posts = loop->kind == POSTS_SESSIONS || loop->kind == POSTS_LISTS;
	struct rig *rig = rig_create(device, job->shape, loop->request);
	struct sample sample = { .operations = ROUND };

	if (loop->kind == READS_COUNTER)
		add_counter(rig);
	while (sample.rounds < job->rounds) {
		rig_start_round(rig, loop->batch);
		if (loop->kind == POLLS)
			deliver(rig, loop, ROUND, job->cold);
		run_round(&sample, loop->run, rig);
		if (posts) {
			complete_requests(rig, loop->traffic, ROUND);
			REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(rig->cq), ROUND, rig->wcs) == ROUND);
		}
		if (posts || loop->kind == POLLS)
			check_completions(rig, expect(loop, ROUND));
	}
	rig_destroy(rig);
	answer_time(&sample);
}

/* Plans `count` polls of some CQs in turn, none of which reveals a completion. */
static void plan_visits(struct visits *visits, struct rig *const *rigs, unsigned cqs, unsigned count)
{
	static uint8_t unused;

	visits->count = count;
	for (unsigned i = 0; i < count; i++)
		visits->list[i] = (struct visit){ rigs[i % cqs]->cq, &unused };
}

/*
 * Hides every completion but the first behind a wrong phase bit, for the visit before its own to
 * reveal. That visit polls another CQ, so the store has landed before the provider reads the entry.
 */
static void hide_completions(struct visits *visits, struct rig *const *rigs, unsigned cqs)
{
	for (unsigned i = 1; i < visits->count; i++) {
		visits->list[i - 1].reveals = phase_byte(rigs[i % cqs], (visits->count - 1 - i) / cqs);
		*visits->list[i - 1].reveals ^= PHASE_BIT;
	}
}

/*
 * Under light load a poll finds a single completion, so that no read barrier can be shared. A warm
 * round polls two CQs in turn. Revealing an entry would bring it into the cache, so a cold round
 * polls many CQs, each of which holds one.
 */
static void time_lone_completions(const struct device *device, const struct job *job)
{
	enum { WARM_CQS = 2, COLD_CQS = 32 };
	const struct loop *loop = job->loop;
	unsigned cqs = job->cold ? COLD_CQS : WARM_CQS, each = job->cold ? 1 : ROUND / WARM_CQS;
	struct sample sample = { .operations = cqs * each };
	struct rig *rigs[COLD_CQS];
	struct visits visits;

	for (unsigned i = 0; i < cqs; i++) {
		rigs[i] = rig_create(device, job->shape, loop->request);
		rig_start_round(rigs[i], 1);
		/* Rings in step would share one cache set, and rings evenly apart would be prefetched. */
		int skipped = 1 + i * (i + 1) * 37 / 2 % ROUND;

		deliver(rigs[i], loop, skipped, false);
		REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(rigs[i]->cq), skipped, visits.wcs) == skipped);
	}
	plan_visits(&visits, rigs, cqs, sample.operations);
	while (sample.rounds < job->rounds) {
		for (unsigned i = 0; i < cqs; i++) {
			rig_start_round(rigs[i], 1);
			deliver(rigs[i], loop, each, job->cold);
		}
		if (!job->cold)
			hide_completions(&visits, rigs, cqs);
		run_round(&sample, loop->run, &visits);
		for (unsigned i = 0; i < visits.count; i++)
			rigs[i % cqs]->wcs[i / cqs] = visits.wcs[i];
		for (unsigned i = 0; i < cqs; i++)
			check_completions(rigs[i], expect(loop, each));
	}
	for (unsigned i = 0; i < cqs; i++)
		rig_destroy(rigs[i]);
	answer_time(&sample);
}

void time_loop(const struct device *device, const struct job *job)
{
	/* Moves the heap about, so that no result rests on one lucky placement of the queues. */
	void *volatile padding = malloc(rand() % 8192);

	if (job->loop->kind == POLLS_ALONE)
		time_lone_completions(device, job);
	else
		time_one_cq(device, job);
	free(padding);
}

void time_floor(const struct device *device, const struct job *job)
{
	const struct loop *loop = job->loop;
	bool lone = loop->kind == POLLS_ALONE;
	struct floor_queues floor = floor_queues(loop, job->shape.thread_domain);
	struct rig rig = { .device = device, .qp = floor.qp, .cq = floor.cq };
	struct sample sample = { .operations = ROUND };
	struct visits visits;

	REQUIRE(loop->kind != READS_COUNTER);
	plan_visits(&visits, &(struct rig *){ &rig }, 1, ROUND);
	rig_start_round(&rig, loop->batch);
	while (sample.rounds < job->rounds)
		run_round(&sample, loop->run, lone ? (void *)&visits : &rig);
	answer_time(&sample);
}
