/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Processes that change under the device. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "support.h"

static struct rig a, b;

static void write_and_check(void)
{
	a.mr = MUST(ibv_reg_mr(a.pd, a.memory, 4096, ACCESS_ALL));
	fill_pattern(a.memory, 4096, 1);
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 4096);
	EXPECT(&a, OK);
	CHECK(has_pattern(b.memory, 4096, 1));
}

/* Its test takes CAP_SYS_PTRACE away from efa-sim. */
CASE(not_dumpable_after_set_up, "manual")
{
	a = END(), b = END();
	CHECK_OK(prctl(PR_SET_DUMPABLE, 0));
	write_and_check();
}

CASE(not_dumpable_from_the_start, "manual")
{
	struct ibv_device **devices = MUST(ibv_get_device_list(NULL));

	CHECK_OK(prctl(PR_SET_DUMPABLE, 0));
	CHECK(!ibv_open_device(devices[0]));
}

static void *outlive_the_main_thread(void *unused)
{
	char text[1];

	WAIT_UNTIL(readlink("/proc/self/exe", text, sizeof(text)) < 0);
	write_and_check();
	struct ibv_context *context = MUST(ibv_open_device(a.context->device));

	MUST(ibv_create_cq(context, 1, NULL, MUST(ibv_create_comp_channel(context)), 0));
	exit(0);
	return unused;
}

CASE(the_main_thread_ends_first)
{
	pthread_t thread;

	a = END(), b = END();
	CHECK_OK(pthread_create(&thread, NULL, outlive_the_main_thread, NULL));
	pthread_exit(NULL);
}

static void *command_with_a_pending_cancel(void *pd)
{
	CHECK_OK(pthread_cancel(pthread_self()));
	*(struct ibv_pd **)pd = ibv_alloc_pd(a.context);
	pthread_testcancel();
	return NULL;
}

CASE(a_command_is_no_cancellation_point)
{
	struct ibv_pd *pd = NULL;
	pthread_t thread;
	void *result;

	a = END();
	CHECK_OK(pthread_create(&thread, NULL, command_with_a_pending_cancel, &pd));
	CHECK_OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && pd);
}

static void *set_up_and_write(void *unused)
{
	a = END(), b = END();
	write_and_check();
	CHECK_EQ(port_counter("rdma_write_bytes"), 4096);
	return unused;
}

CASE(a_thread_has_the_smallest_stack)
{
	pthread_attr_t attributes;
	pthread_t thread;

	CHECK_OK(pthread_attr_init(&attributes));
	CHECK_OK(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN));
	CHECK_OK(pthread_create(&thread, &attributes, set_up_and_write, NULL));
	CHECK_OK(pthread_join(thread, NULL));
}

/* UCX has an sbrk too, which is safe only under the allocator's lock. */
void *sbrk(intptr_t increment)
{
	FAIL("sbrk(%ld) was called", (long)increment);
}

CASE(free_does_not_call_the_programs_sbrk)
{
	a = END();
	free(MUST(realpath(".", NULL)));
}

CASE(no_free_descriptor, "manual")
{
	a = END();
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, 3 }));
	CHECK_NULL(ibv_alloc_pd(a.context), EMFILE);
}

CASE(another_user, "manual")
{
	a = END();
	/* Only root can become another user. Anybody else can lock themselves out. */
	if (setuid(65534))
		shell("chmod 0 \"$EFA_SIM_FOLDER/socket\"");
	CHECK_NULL(ibv_alloc_pd(a.context), EIO);
}

/* Says that it has the device, and polls for ever. */
CASE(polling, "manual")
{
	a = END();
	CHECK(puts("polling") >= 0 && !fflush(stdout));
	for (;; usleep(1000))
		CHECK_POLL(&a, ENOENT);
}

CASE(exec_frees_what_was_open, "max_pd=1")
{
	MUST(ibv_alloc_pd(open_device()));
	if (!getenv("AGAIN") && !setenv("AGAIN", "1", 1))
		CHECK_OK(execl("/proc/self/exe", "cases", "process::exec_frees_what_was_open", NULL));
}

/* Opens the device in 40 processes at once, and prints how many of them could. */
CASE(a_crowd, "manual")
{
	int answers[2], opened = 0;

	CHECK_OK(pipe(answers));
	for (int i = 0; i < 40; i++) {
		if (!fork()) {
			struct ibv_device **devices = MUST(ibv_get_device_list(NULL));
			char is_open = MUST(*devices) && ibv_open_device(*devices);

			CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
			CHECK_EQ(write(answers[1], &is_open, 1), 1);
			pause();
		}
	}
	for (char is_open, i = 0; i < 40; i++, opened += is_open)
		CHECK_EQ(read(answers[0], &is_open, 1), 1);
	printf("%d\n", opened);
	/* The server still answers. */
	ctl("heal");
}

CASE(with_an_unruly_name, "manual")
{
	CHECK_OK(prctl(PR_SET_NAME, "a\033[2J\nb"));
	open_device();
}
