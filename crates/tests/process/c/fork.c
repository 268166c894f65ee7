/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The lists that efa-doctor reads have one lock, which a child must never inherit locked. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>

#include "rig.h"

static _Thread_local bool dawdles;
static _Atomic int dawdled;
static _Atomic bool forking, done;

/* Keeps each mutex until a fork is about to start and for a while longer, so that the fork finds it taken. */
int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
	static __typeof__(pthread_mutex_unlock) *real;
	Dl_info caller;

	if (!real)
		real = dlsym(RTLD_NEXT, "pthread_mutex_unlock");
	if (dawdles && dladdr(__builtin_return_address(0), &caller) &&
	    !strcmp(caller.dli_fname, getenv("EFA_TEST_PROVIDER"))) {
		dawdled++;
		WAIT_UNTIL(forking);
		usleep(200000);
	}
	return real(mutex);
}

static void *create_cq(void *context)
{
	dawdles = true;
	make_cq(context, 8);
	done = true;
	return NULL;
}

CASE(a_child_can_close_a_device_that_another_thread_was_using)
{
	struct ibv_context *context = open_device();
	pthread_t thread;
	int status;

	CHECK_OK(pthread_create(&thread, NULL, create_cq, context));
	WAIT_UNTIL(dawdled || done);
	CHECK(dawdled || on_stock());
	forking = true;
	pid_t child = fork();

	if (!child) {
		alarm(20);
		_exit(ibv_close_device(context));
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
	CHECK_OK(pthread_join(thread, NULL));
}
