/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Polls that each find a single completion, as under light load, so that no read barrier can be
 * shared. The device must not write on the clock, so a round visits many CQs, once each.
 */
#include "measure.h"
#include "requests.h"

enum { CQS = 32 };

/* Copies of what the timed loops need: the rigs themselves would crowd the cache. */
struct visits {
	struct ibv_cq_ex *cqs[CQS];
	struct ibv_wc wcs[CQS + MAX_BATCH];
};

static void poll_each(void *argument)
{
	struct visits *visits = argument;

	for (unsigned i = 0; i < CQS; i++)
		REQUIRE(ibv_poll_cq(ibv_cq_ex_to_cq(visits->cqs[i]), MAX_BATCH, &visits->wcs[i]) == 1);
}

static void poll_each_extended(void *argument)
{
	struct visits *visits = argument;
	struct ibv_poll_cq_attr attr = { 0 };

	for (unsigned i = 0; i < CQS; i++) {
		struct ibv_cq_ex *cq = visits->cqs[i];

		REQUIRE(!ibv_start_poll(cq, &attr));
		read_completion(cq, &visits->wcs[i], PUPPET_RECV_QUEUE);
		REQUIRE(ibv_next_poll(cq) == ENOENT);
		ibv_end_poll(cq);
	}
}

static void receive_one(struct rig *rig)
{
	struct lane *lane = rig->lanes;

	REQUIRE(!post_recv(lane->qp, ++rig->first_id, rig->sge));
	REQUIRE(puppet_complete_recvs(&lane->puppet, &rig->puppet, 0, MESSAGE_BYTES) == 1);
}

void time_lone(const struct device *device, bool extended, bool thread_domain, unsigned rounds)
{
	void (*work)(void *) = extended ? poll_each_extended : poll_each;
	struct sample sample = { .operations = CQS };
	struct rig *rigs[CQS];
	struct visits visits;

	for (unsigned i = 0; i < CQS; i++) {
		rigs[i] = rig_create(device, (struct rig_shape){ 1, 64, 0, thread_domain });
		visits.cqs[i] = rigs[i]->cq;
		/* Rings are page-aligned: in step, they would all use the same cache set. */
		for (unsigned skip = 0; skip < 4 * i; skip++) {
			receive_one(rigs[i]);
			wait_wc(ibv_cq_ex_to_cq(rigs[i]->cq));
		}
	}
	while (sample.rounds < rounds) {
		for (unsigned i = 0; i < CQS; i++)
			receive_one(rigs[i]);
		run_round(&sample, work, &visits);
		for (unsigned i = 0; i < CQS; i++)
			REQUIRE(visits.wcs[i].status == IBV_WC_SUCCESS &&
				visits.wcs[i].wr_id == rigs[i]->first_id);
	}
	for (unsigned i = 0; i < CQS; i++)
		rig_destroy(rigs[i]);
	answer_time(&sample);
}
