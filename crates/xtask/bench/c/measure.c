/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "measure.h"

#include <sched.h>
#include <time.h>

/*
 * The thread's own clock would take a system call, which lasts longer than a cold poll and disturbs
 * the caches. Rounds are so short that few lose the CPU, and trimmed_mean() drops those.
 */
static int64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* callgrind is told to count inside the function of this name. */
__attribute__((noinline)) void measured_region(void (*work)(void *), void *argument)
{
	work(argument);
	/* No tail call, or callgrind would miss the return. */
	__asm__ volatile("" ::: "memory");
}

void measure_round(struct sample *sample, void (*work)(void *), void *argument)
{
	REQUIRE(sample->rounds < MAX_ROUNDS);
	/* Stores from the preparation must not drain on the round's time. */
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	int64_t start = now();

	measured_region(work, argument);
	sample->nanoseconds[sample->rounds++] = now() - start;
}

void run_round(struct sample *sample, void (*work)(void *), void *argument)
{
	if (sample->warm_ups < WARM_UP_ROUNDS) {
		sample->warm_ups++;
		work(argument);
	} else {
		measure_round(sample, work, argument);
	}
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Drops the rounds that were interrupted, yet resolves less than one step of the clock. */
static double trimmed_mean(double *values, unsigned count, unsigned dropped)
{
	double sum = 0;

	qsort(values, count, sizeof(*values), compare);
	for (unsigned i = dropped; i < count - dropped; i++)
		sum += values[i];
	return sum / (count - 2 * dropped);
}

static double clock_cost(void)
{
	double gaps[64];

	for (unsigned i = 0; i < 64; i++) {
		int64_t start = now();

		gaps[i] = now() - start;
	}
	return trimmed_mean(gaps, 64, 16);
}

double nanoseconds_per_operation(struct sample *sample)
{
	REQUIRE(sample->rounds);
	unsigned dropped = sample->rounds / (sample->uneven ? 16 : 4);

	return (trimmed_mean(sample->nanoseconds, sample->rounds, dropped) - clock_cost()) / sample->operations;
}

void answer_time(struct sample *sample)
{
	answer(nanoseconds_per_operation(sample), sample->operations * sample->rounds);
}

/* callgrind is told to write its count after the function of this name. */
__attribute__((noinline)) void answer(double figure, unsigned operations)
{
	printf("%f %u\n", figure, operations);
	REQUIRE(!fflush(stdout));
}

void pin_thread(unsigned nth)
{
	static cpu_set_t allowed;
	cpu_set_t chosen;

	if (!CPU_COUNT(&allowed))
		REQUIRE(!sched_getaffinity(0, sizeof(allowed), &allowed));
	REQUIRE(nth < (unsigned)CPU_COUNT(&allowed));
	CPU_ZERO(&chosen);
	for (int cpu = CPU_SETSIZE - 1; !CPU_COUNT(&chosen); cpu--)
		if (CPU_ISSET(cpu, &allowed) && !nth--)
			CPU_SET(cpu, &chosen);
	REQUIRE(!sched_setaffinity(0, sizeof(chosen), &chosen));
}
