/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Runs a timed loop round after round, with the NIC's work and every check between the rounds. */
#include "measure.h"
#include "requests.h"

static void deliver(struct queues *queues, const struct loop *loop, unsigned count, bool cold)
{
	post_requests(queues, loop->traffic, count);
	complete_requests(queues, loop->traffic, count);
	if (cold)
		evict_completions(queues);
}

static struct expected expect(const struct loop *loop, unsigned count)
{
	return (struct expected){
		.traffic = loop->traffic,
		.count = count,
		.distinct_ids = loop->kind == POSTS_LISTS ? MAX_BATCH : count,
		.has_qp_num = loop->reader != PLAIN_FIELDS && loop->reader != EFA_DIRECT_FIELDS,
		.has_sender = loop->reader != EFA_DIRECT_FIELDS,
	};
}

static void add_counter(struct queues *queues)
{
	struct ibv_comp_cntr_init_attr attr = { .type = IBV_COMP_CNTR_TYPE_WRS };

	REQUIRE(queues->counter = ibv_create_comp_cntr(queues->rig->context, &attr));
	REQUIRE(!ibv_set_comp_cntr(queues->counter, COUNTER_VALUE));
}

static void time_one_cq(const struct rig *rig, const struct job *job)
{
	const struct loop *loop = job->loop;
	bool posts = loop->kind == POSTS_SESSIONS || loop->kind == POSTS_LISTS;
	struct queues *queues = queues_create(rig, job->shape, loop->request);
	struct sample sample = { .operations = ROUND };

	if (loop->kind == READS_COUNTER)
		add_counter(queues);
	while (sample.rounds < job->rounds) {
		queues_start_round(queues, loop->batch);
		if (loop->kind == POLLS)
			deliver(queues, loop, ROUND, job->cold);
		run_round(&sample, loop->run, queues);
		if (posts) {
			complete_requests(queues, loop->traffic, ROUND);
			REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(queues->cq), ROUND, queues->wcs) == ROUND);
		}
		if (posts || loop->kind == POLLS)
			check_completions(queues, expect(loop, ROUND));
	}
	queues_destroy(queues);
	answer_time(&sample);
}

/* Plans `count` polls of some CQs in turn, none of which reveals a completion. */
static void plan_visits(struct visits *visits, struct queues *const *sets, unsigned cqs, unsigned count)
{
	static uint8_t unused;

	visits->count = count;
	for (unsigned i = 0; i < count; i++)
		visits->list[i] = (struct visit){ sets[i % cqs]->cq, &unused };
}

/*
 * Hides every completion but the first behind a wrong phase bit, for the visit before its own to
 * reveal. That visit polls another CQ, so the store has landed before the provider reads the entry.
 */
static void hide_completions(struct visits *visits, struct queues *const *sets, unsigned cqs)
{
	for (unsigned i = 1; i < visits->count; i++) {
		visits->list[i - 1].reveals = phase_byte(sets[i % cqs], (visits->count - 1 - i) / cqs);
		*visits->list[i - 1].reveals ^= PHASE_BIT;
	}
}

/*
 * Under light load a poll finds a single completion, so that no read barrier can be shared. A warm
 * round polls two CQs in turn. Revealing an entry would bring it into the cache, so a cold round
 * polls many CQs, each of which holds one.
 */
static void time_lone_completions(const struct rig *rig, const struct job *job)
{
	enum { WARM_CQS = 2, COLD_CQS = 32 };
	const struct loop *loop = job->loop;
	unsigned cqs = job->cold ? COLD_CQS : WARM_CQS, each = job->cold ? 1 : ROUND / WARM_CQS;
	struct sample sample = { .operations = cqs * each };
	struct queues *sets[COLD_CQS];
	struct visits visits = { 0 };

	for (unsigned i = 0; i < cqs; i++) {
		sets[i] = queues_create(rig, job->shape, loop->request);
		queues_start_round(sets[i], 1);
		/* Rings in step would share one cache set, and rings evenly apart would be prefetched. */
		int skipped = 1 + i * (i + 1) * 37 / 2 % ROUND;

		deliver(sets[i], loop, skipped, false);
		REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(sets[i]->cq), skipped, visits.wcs) == skipped);
	}
	plan_visits(&visits, sets, cqs, sample.operations);
	while (sample.rounds < job->rounds) {
		for (unsigned i = 0; i < cqs; i++) {
			queues_start_round(sets[i], 1);
			deliver(sets[i], loop, each, job->cold);
		}
		if (!job->cold)
			hide_completions(&visits, sets, cqs);
		run_round(&sample, loop->run, &visits);
		for (unsigned i = 0; i < visits.count; i++)
			sets[i % cqs]->wcs[i / cqs] = visits.wcs[i];
		for (unsigned i = 0; i < cqs; i++)
			check_completions(sets[i], expect(loop, each));
	}
	for (unsigned i = 0; i < cqs; i++)
		queues_destroy(sets[i]);
	answer_time(&sample);
}

void time_loop(const struct rig *rig, const struct job *job)
{
	/* Moves the heap about, so that no result rests on one lucky placement of the queues. */
	void *volatile padding = malloc(rand() % 8192);

	if (job->loop->kind == POLLS_ALONE)
		time_lone_completions(rig, job);
	else
		time_one_cq(rig, job);
	free(padding);
}
