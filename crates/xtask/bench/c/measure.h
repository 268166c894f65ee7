/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What the benchmark's programs share: failing, timing, and talking to the runner. */
#ifndef MEASURE_H
#define MEASURE_H

#include "harness.h"

/* Unlike CHECK, it costs a timed loop no call. */
#define REQUIRE(condition) \
	((condition) ? (void)0 : FAIL("`%s` is false (errno: %s)", #condition, strerror(errno)))

enum {
	MAX_ROUNDS = 512,
	/* Enough to touch every page of the rings and to train the branch predictors. */
	WARM_UP_ROUNDS = 4,
};

/* The rounds of one request, each of `operations` operations. */
struct sample {
	unsigned operations;
	bool uneven; /* the rounds differ by nature, as in how many cache lines they miss */
	unsigned warm_ups;
	unsigned rounds;
	double nanoseconds[MAX_ROUNDS];
};

/* Runs `work` as one round. It is the only code that the clock and callgrind see. */
void measure_round(struct sample *sample, void (*work)(void *), void *argument);

/* The same, but the first WARM_UP_ROUNDS of a sample are not measured. */
void run_round(struct sample *sample, void (*work)(void *), void *argument);

/* The mean of the middle half of the rounds (7/8 if uneven), less the clock's cost, per operation. */
double nanoseconds_per_operation(struct sample *sample);

/* Answers with nanoseconds_per_operation(). */
void answer_time(struct sample *sample);

/* Answers the current request with a figure, and the number of operations that were measured. */
void answer(double figure, unsigned operations);

/* Binds the calling thread to the nth of the CPUs that the process started with, from the last. */
void pin_thread(unsigned nth);

#endif
