/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The verbs benchmark: one binary for every provider, run under `efa-sim run --passive`. It answers
 * one request a line, so that the runner can alternate between providers every few milliseconds.
 *
 *   loop NAME THREAD_DOMAIN QPS ROUNDS      duplex NAME ROUNDS
 *   cold NAME THREAD_DOMAIN QPS ROUNDS
 */
#include "measure.h"
#include "requests.h"

static bool serve(const struct rig *rig, const char *request)
{
	unsigned thread_domain, qps, rounds;
	const struct loop *loop;
	char verb[8], name[32];

	if (sscanf(request, "duplex %31s %u", name, &rounds) == 2 && (loop = find_loop(name))) {
		time_duplex(rig, loop, rounds);
	} else if (sscanf(request, "%7s %31s %u %u %u", verb, name, &thread_domain, &qps, &rounds) == 5 &&
		   (loop = find_loop(name))) {
		struct job job = {
			.loop = loop,
			.shape = loop_shape(loop, qps, thread_domain),
			.cold = !strcmp(verb, "cold"),
			.rounds = rounds,
		};

		if (!strcmp(verb, "loop") || job.cold)
			time_loop(rig, &job);
		else
			return false;
	} else {
		return false;
	}
	return true;
}

int main(void)
{
	char request[128];

	pin_thread(0);
	/* The rig then has both kinds of domain: `base_pd` for locked queues, and `pd` for the others. */
	variant.thread_domain = true;
	struct rig rig = rig_open();

	fill_pattern(rig.memory, rig.mr->length, 1);
	while (fgets(request, sizeof(request), stdin)) {
		/* A failed check prints errno, which must not be left over from the set-up. */
		errno = 0;
		if (!serve(&rig, request)) {
			fprintf(stderr, "bad request: %s", request);
			return EXIT_FAILURE;
		}
	}
	return EXIT_SUCCESS;
}
