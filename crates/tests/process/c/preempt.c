/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A poller that takes the processor from a thread in the middle of a reset, and never gives it back. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "rig.h"

enum { POLLS = 2000, PERIOD_US = 50 };

static struct rig rig;
static _Atomic int polls;

static void poll_once(void)
{
	CHECK_POLL(&rig, ENOENT);
	polls++;
}

static void reset_until_polled_enough(void)
{
	while (polls < POLLS)
		CHECK_OK(move_qp(rig.qp, IBV_QPS_RESET));
}

static void on_timer(int number)
{
	(void)number;
	poll_once();
	/* On a slow machine, the signals could otherwise leave no time for the program to end. */
	if (polls == POLLS)
		CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
}

CASE(a_signal_handler_may_poll_beside_a_reset, PASSIVE "with_extended=false,true")
{
	const struct timeval period = { .tv_usec = PERIOD_US };

	variant.extended = setting("with_extended");
	rig = RIG();
	/* A handler that spins is ended by this limit. */
	CHECK_OK(setrlimit(RLIMIT_CPU, &(struct rlimit){ 5, 5 }));
	CHECK(signal(SIGALRM, on_timer) != SIG_ERR);
	CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
	reset_until_polled_enough();
}

static void *poll_in_real_time(void *unused)
{
	/* The kernel kills the process if this thread runs for 0.2 s without sleeping. */
	CHECK_OK(setrlimit(RLIMIT_RTTIME, &(struct rlimit){ 200000, 200000 }));
	CHECK_OK(pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ 1 }));
	while (polls < POLLS) {
		usleep(PERIOD_US);
		poll_once();
	}
	return unused;
}

CASE(a_realtime_poller_may_share_a_processor_with_a_reset, PASSIVE "with_extended=false,true")
{
	pthread_t poller;
	cpu_set_t one;

	variant.extended = setting("with_extended");
	rig = RIG();
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECK_OK(sched_setaffinity(0, sizeof(one), &one));
	CHECK_OK(pthread_create(&poller, NULL, poll_in_real_time, NULL));
	reset_until_polled_enough();
	CHECK_OK(pthread_join(poller, NULL));
}
