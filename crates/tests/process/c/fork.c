/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* fork() beside verbs. `waits.c` also forks at each instruction of a verb, as a signal handler may. */
#include <pthread.h>
#include <sys/wait.h>

#include "rig.h"

/* A library's own lock, which it holds around its calls of verbs and across fork(). */
static pthread_mutex_t library = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool locked, forking, done;
static struct rig rig;

static void before_fork(void)
{
	forking = true;
	pthread_mutex_lock(&library);
}

static void after_fork(void)
{
	pthread_mutex_unlock(&library);
}

static void use_a_device(void)
{
	struct rig own = RIG();

	rig_reset_qp(&own);
	rig_close(&own);
}

static void *use_verbs_under_the_lock(void *unused)
{
	pthread_mutex_lock(&library);
	locked = true;
	WAIT_UNTIL(forking);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(make_cq(rig.context, 8))));
	rig_reset_qp(&rig);
	use_a_device();
	pthread_mutex_unlock(&library);
	return unused;
}

static void *fork_a_child(void *unused)
{
	pid_t child = fork();
	int status;

	if (!child) {
		use_a_device();
		_exit(ibv_close_device(rig.context));
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
	done = true;
	return unused;
}

static void check_fork(void)
{
	pthread_t user, forker;

	CHECK_OK(pthread_create(&user, NULL, use_verbs_under_the_lock, NULL));
	WAIT_UNTIL(locked);
	CHECK_OK(pthread_create(&forker, NULL, fork_a_child, NULL));
	WAIT_UNTIL(done);
	CHECK_OK(pthread_join(user, NULL));
	CHECK_OK(pthread_join(forker, NULL));
}

/* A handler that a provider registered later would run before the library's. */
CASE(a_handler_may_wait_for_a_thread_that_uses_verbs)
{
	CHECK_OK(pthread_atfork(before_fork, after_fork, after_fork));
	rig = RIG();
	check_fork();
}

CASE(handlers_may_use_verbs)
{
	/* A deadlock then ends the case. */
	alarm(50);
	CHECK_OK(pthread_atfork(use_a_device, use_a_device, use_a_device));
	rig = RIG();
	fork_a_child(NULL);
}
