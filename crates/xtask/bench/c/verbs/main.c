/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The verbs benchmark: one binary for every provider, run under `efa-sim run --passive`. It answers
 * one request a line, so that the runner can alternate between providers every few milliseconds.
 * A request is "MODE LOOP THREAD_DOMAIN QPS BACKLOG ROUNDS", and these are the modes:
 *
 *   warm       whole rounds
 *   duplex     the same, while another thread polls
 *   cold       single batches, with the completions in no cache
 *   cold-cqs   a lone completion in each of many CQs, likewise
 *   evicted    single batches, with the provider's state in no cache
 */
#include "evict.h"
#include "measure.h"
#include "requests.h"

static void serve(const struct rig *rig, const char *request)
{
	unsigned thread_domain, qps, backlog;
	char mode[16], name[32];
	struct job job;

	if (sscanf(request, "%15s %31s %u %u %u %u", mode, name, &thread_domain, &qps, &backlog, &job.rounds) != 6 ||
	    !(job.loop = find_loop(name)))
		FAIL("bad request: %s", request);
	job.shape = loop_shape(job.loop, qps, thread_domain);
	if (!strcmp(mode, "warm"))
		time_loop(rig, &job);
	else if (!strcmp(mode, "duplex"))
		time_duplex(rig, &job);
	else if (!strcmp(mode, "cold"))
		time_cold_batch(rig, &job, backlog, evict_completions);
	else if (!strcmp(mode, "cold-cqs"))
		time_cold_cqs(rig, &job);
	else if (!strcmp(mode, "evicted"))
		time_cold_batch(rig, &job, backlog, evict_state);
	else
		FAIL("bad request: %s", request);
}

int main(void)
{
	char request[128];

	pin_thread(0);
	keep_state_in_heap();
	/* The rig then has both kinds of domain: `base_pd` for locked queues, and `pd` for the others. */
	variant.thread_domain = true;
	struct rig rig = rig_open();

	fill_pattern(rig.memory, rig.mr->length, 1);
	while (fgets(request, sizeof(request), stdin)) {
		/* This moves the heap about, so that no result rests on one lucky placement of the queues. */
		void *volatile padding = malloc(rand() % 8192);

		/* A failed check prints errno, which must not be left over from the set-up. */
		errno = 0;
		serve(&rig, request);
		free(padding);
	}
	return EXIT_SUCCESS;
}
