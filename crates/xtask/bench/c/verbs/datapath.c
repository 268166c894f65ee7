/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Runs a timed loop round after round, with the NIC's work and every check between the rounds. */
#include "evict.h"
#include "measure.h"
#include "requests.h"

static void deliver(struct queues *queues, enum traffic traffic, unsigned count)
{
	post_requests(queues, traffic, count);
	complete_requests(queues, traffic, count);
}

static struct expected expect(const struct loop *loop, enum traffic traffic, unsigned count)
{
	return (struct expected){
		.traffic = traffic,
		.count = count,
		.distinct_ids = loop->kind == POSTS_LISTS && count > MAX_BATCH ? MAX_BATCH : count,
		.has_qp_num = loop->reader != PLAIN_FIELDS && loop->reader != EFA_DIRECT_FIELDS,
		.has_sender = loop->reader != EFA_DIRECT_FIELDS,
	};
}

static bool posts(const struct loop *loop)
{
	return loop->kind == POSTS_SESSIONS || loop->kind == POSTS_LISTS;
}

/* Takes the completions from the `first` up to `count` into `wcs`, off the clock. */
static void drain(struct queues *queues, unsigned first, unsigned count)
{
	int left = count - first;

	REQUIRE(!left || ibv_poll_cq(ibv_cq_ex_to_cq(queues->cq), left, queues->wcs + first) == left);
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
	struct queues *queues = queues_create(rig, job->shape, loop->request);
	struct sample sample = { .operations = ROUND };

	if (loop->kind == READS_COUNTER)
		add_counter(queues);
	while (sample.rounds < job->rounds) {
		queues_start_round(queues, loop->batch);
		if (loop->kind == POLLS)
			deliver(queues, loop->traffic, ROUND);
		run_round(&sample, loop->run, queues);
		if (posts(loop)) {
			complete_requests(queues, loop->traffic, ROUND);
			drain(queues, 0, ROUND);
		}
		if (posts(loop) || loop->kind == POLLS)
			check_completions(queues, expect(loop, loop->traffic, ROUND));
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

enum { WARM_CQS = 2, COLD_CQS = 32 };

/* What the ith CQ of a loop completes. A MESSAGES loop has its sender first. */
static enum traffic traffic_of(const struct loop *loop, unsigned i)
{
	return loop->kind == MESSAGES && !i ? SENDS : loop->traffic;
}

/*
 * Under light load a poll finds a single completion, which shares no lock or barrier with another. A
 * warm round polls two CQs in turn. Revealing an entry would bring it into the cache, so a cold round
 * polls many CQs, each of which holds one.
 */
static void time_lone_completions(const struct rig *rig, const struct job *job, bool cold)
{
	const struct loop *loop = job->loop;
	bool messages = loop->kind == MESSAGES;
	unsigned cqs = cold ? COLD_CQS : WARM_CQS, each = cold ? 1 : ROUND / WARM_CQS;
	struct sample sample = { .operations = messages ? each : cqs * each };
	struct queues *sets[COLD_CQS];

	for (unsigned i = 0; i < cqs; i++) {
		/* Rings in step would share one cache set, and rings evenly apart would be prefetched. */
		unsigned skipped = 1 + i * (i + 1) * 37 / 2 % ROUND;

		sets[i] = queues_create(rig, job->shape, loop->request);
		queues_start_round(sets[i], 1);
		deliver(sets[i], traffic_of(loop, i), skipped);
		drain(sets[i], 0, skipped);
	}
	struct visits visits = { .sender = sets[0], .receiver = sets[1] };

	plan_visits(&visits, sets, cqs, cqs * each);
	for (bool posted = false; sample.rounds < job->rounds; posted = messages) {
		for (unsigned i = 0; i < cqs; i++) {
			queues_start_round(sets[i], 1);
			if (!posted)
				post_requests(sets[i], traffic_of(loop, i), each);
			complete_requests(sets[i], traffic_of(loop, i), each);
			if (cold)
				evict_completions(sets[i]);
		}
		if (!cold)
			hide_completions(&visits, sets, cqs);
		run_round(&sample, loop->run, &visits);
		for (unsigned i = 0; i < visits.count; i++)
			sets[i % cqs]->wcs[i / cqs] = visits.wcs[i];
		for (unsigned i = 0; i < cqs; i++)
			check_completions(sets[i], expect(loop, traffic_of(loop, i), each));
	}
	for (unsigned i = 0; i < cqs; i++)
		queues_destroy(sets[i]);
	answer_time(&sample);
}

void time_cold_cqs(const struct rig *rig, const struct job *job)
{
	REQUIRE(job->loop->kind == POLLS_ALONE);
	time_lone_completions(rig, job, true);
}

void time_loop(const struct rig *rig, const struct job *job)
{
	if (job->loop->kind == POLLS_ALONE || job->loop->kind == MESSAGES)
		time_lone_completions(rig, job, false);
	else
		time_one_cq(rig, job);
}

/* A round is one batch, since the processor would overlap the misses of several and hide their latency. */
void time_cold_batch(const struct rig *rig, const struct job *job, unsigned backlog,
		     void (*evict)(const struct queues *))
{
	const struct loop *loop = job->loop;
	bool lone = loop->kind == POLLS_ALONE;
	struct queues *queues = queues_create(rig, job->shape, loop->request);
	struct sample sample = { .operations = lone ? 1 : loop->batch, .uneven = true };
	unsigned count = backlog > sample.operations ? backlog : sample.operations;
	struct visits visits;

	REQUIRE(count <= ROUND && (posts(loop) || lone || loop->kind == POLLS));
	plan_visits(&visits, &queues, 1, 1);
	while (sample.rounds < job->rounds) {
		queues_start_round(queues, loop->batch);
		if (!posts(loop))
			deliver(queues, loop->traffic, count);
		evict(queues);
		run_round(&sample, loop->run_batch, lone ? (void *)&visits : queues);
		if (lone)
			queues->wcs[0] = visits.wcs[0];
		if (posts(loop))
			complete_requests(queues, loop->traffic, count);
		drain(queues, posts(loop) ? 0 : sample.operations, count);
		check_completions(queues, expect(loop, loop->traffic, count));
	}
	queues_destroy(queues);
	answer_time(&sample);
}
