/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A cancelled thread ends in a verb only while ibv_destroy_cq waits for events to be acknowledged.
 * Any other verb completes, and the request stays pending.
 *
 * This file is built with -fexceptions, so a clean-up handler runs only if the unwinder gets
 * through the provider's frames, as for a C++ destructor.
 */
#include <dirent.h>
#include <pthread.h>

#include "rig.h"

static struct rig rig;
static struct ibv_cq *doomed_cq;
static _Atomic bool cleaned_up, started, returned;

static void note_clean_up(void *unused)
{
	(void)unused;
	cleaned_up = true;
}

static void *run_body(void *body)
{
	pthread_cleanup_push(note_clean_up, NULL);
	started = true;
	((void (*)(void))body)();
	returned = true;
	pthread_testcancel();
	pthread_cleanup_pop(false);
	return NULL;
}

static pthread_t start(void (*body)(void))
{
	pthread_t thread;

	cleaned_up = started = returned = false;
	CHECK_OK(pthread_create(&thread, NULL, run_body, body));
	WAIT_UNTIL(started);
	return thread;
}

static void check_cancelled(pthread_t thread)
{
	void *result;

	WAIT_UNTIL(!pthread_tryjoin_np(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
	CHECK(cleaned_up);
}

static void cancel_self(void)
{
	pthread_cancel(pthread_self());
}

/* Runs a body that cancels its own thread. It must return, and leave the request pending. */
static void check_held_off(void (*body)(void))
{
	check_cancelled(start(body));
	CHECK(returned);
}

/* libibverbs reads these when it first lists the devices. */
static void turn_on_the_log(void)
{
	setenv("VERBS_LOG_LEVEL", "4", true);
	setenv("VERBS_LOG_FILE", "/dev/null", true);
}

static void check_traffic(void)
{
	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 1));
	rig_expect(&rig, 1);
	rig_expect(&rig, 1);
}

static void be_refused_often(void)
{
	struct efadv_device_attr attr;

	cancel_self();
	for (int i = 0; i < 1000; i++)
		CHECK_EQ(efadv_query_device(rig.context, &attr, 0), EINVAL);
}

/* The C provider's thread ends when stdio's buffer fills. */
CASE(a_call_that_logs_completes, "stock=wrong")
{
	turn_on_the_log();
	rig = RIG();
	trigger_fault();
	check_held_off(be_refused_often);
	check_traffic();
	rig_close(&rig);
}

static void log_from_the_data_path(void)
{
	struct ibv_sge sge = sge_at(rig.mr, 0, 8);
	struct ibv_send_wr unsignalled = rig_send_wr(&rig, 1, &sge, 1);

	unsignalled.send_flags = 0;
	cancel_self();
	CHECK_EQ(rig_post(&rig, &unsignalled), EINVAL);
	CHECK_EQ(rig_wait(&rig).status, IBV_WC_LOC_PROT_ERR);
	CHECK_POLL(&rig, EINVAL);
}

VARIANT_CASE(logging_on_the_data_path_leaves_no_lock_held, PASSIVE)
{
	turn_on_the_log();
	rig = RIG();
	CHECK_OK(rig_send(&rig, 1));
	struct puppet_cqe failed = nic_take_send(&rig), stale = failed;

	failed.status = 5;
	stale.qp_num++;
	nic_write(&rig, failed);
	nic_write(&rig, stale);
	check_held_off(log_from_the_data_path);
	rig_completed_send(&rig, 2);
	rig_expect(&rig, 2);
	rig_close(&rig);
}

static void destroy_cq(void)
{
	ibv_destroy_cq(doomed_cq);
}

/* Leaves a CQ that has no QP and one unacknowledged event. */
static void take_an_event(void)
{
	void *context;

	rig = RIG(.with_channel = true);
	CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
	check_traffic();
	CHECK_OK(ibv_get_cq_event(rig.channel, &doomed_cq, &context));
	CHECK_EQ(ibv_destroy_cq(doomed_cq), EBUSY);
	rig_destroy_qp(&rig);
}

static void cancel_in_destroy_cq(void)
{
	pthread_t thread = start(destroy_cq);

	/* Most of the time it is waiting by then. If not, it ends when it starts to. */
	usleep(20000);
	pthread_cancel(thread);
	check_cancelled(thread);
	CHECK(!returned);
}

CASE(a_thread_ends_while_it_waits_for_an_acknowledgement)
{
	take_an_event();
	cancel_in_destroy_cq();
}

/* The C provider leaves the CQ's mutex locked, so the acknowledgement would hang. */
CASE(a_cancelled_destruction_can_be_finished, "stock=wrong")
{
	take_an_event();
	cancel_in_destroy_cq();
	trigger_fault();
	CHECK_OK(pthread_mutex_trylock(&doomed_cq->mutex));
	pthread_mutex_unlock(&doomed_cq->mutex);
	ibv_ack_cq_events(doomed_cq, 1);
	/* The kernel gives this one the handle that the other had. */
	struct ibv_cq *successor = ibv_cq_ex_to_cq(make_cq(rig.context, 8));

	CHECK_OK(ibv_destroy_cq(doomed_cq));
	CHECK_OK(ibv_destroy_cq(successor));
	CHECK_OK(ibv_destroy_comp_channel(rig.channel));
}

/* Only the events that the kernel has counted are waited for. */
CASE(an_event_that_the_program_made_up_needs_no_acknowledgement)
{
	rig = RIG(.with_channel = true);
	struct ibv_comp_channel channel = *rig.channel;
	void *context;
	int ends[2];

	CHECK_OK(pipe(ends));
	CHECK_EQ(write(ends[1], &rig.cq, sizeof(rig.cq)), sizeof(rig.cq));
	channel.fd = ends[0];
	CHECK_OK(ibv_get_cq_event(&channel, &doomed_cq, &context));
	rig_close(&rig);
}

static void use_every_command(void)
{
	cancel_self();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(rig.context));
	struct ibv_cq *cq = ibv_cq_ex_to_cq(make_cq(rig.context, 8));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 8, OPS_SEND);
	struct ibv_qp *qp = make_qp(&attr);

	CHECK_OK(move_qp(qp, IBV_QPS_RESET));
	CHECK_OK(ibv_destroy_qp(qp));
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK_OK(ibv_destroy_ah(make_ah(pd)));
	free_mr(make_mr(pd, 4096, 0));
	CHECK_OK(ibv_dealloc_pd(pd));
}

CASE(an_ioctl_is_no_cancellation_point)
{
	rig = rig_open();
	check_held_off(use_every_command);
}

static int open_descriptors(void)
{
	DIR *folder = MUST(opendir("/proc/self/fd"));
	int count = 0;

	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

static void close_device(void)
{
	cancel_self();
	CHECK_OK(ibv_close_device(rig.context));
}

CASE(closing_a_device_completes, "stock=wrong")
{
	CHECK_OK(ibv_close_device(open_device()));
	int before = open_descriptors();

	rig.context = open_device();
	trigger_fault();
	check_held_off(close_device);
	CHECK_EQ(open_descriptors(), before);
}

/* A kernel before 5.0 takes commands by write(), which is a cancellation point. Here each is refused. */
static int written_fd = -1;

ssize_t write(int fd, const void *bytes, size_t length)
{
	if (fd != written_fd)
		return NEXT(write)(fd, bytes, length);
	pthread_testcancel();
	errno = EIO;
	return -1;
}

static void send_commands_by_write(bool by_write)
{
	/* The head of libibverbs' verbs_ex_private. */
	struct {
		uint64_t unsupported_ioctls[2];
		uint32_t driver_id;
		bool use_ioctl_write;
	} *private_part = (void *)verbs_get_ctx(rig.context)->priv;

	CHECK_EQ(private_part->use_ioctl_write, by_write);
	private_part->use_ioctl_write = !by_write;
	written_fd = by_write ? rig.context->cmd_fd : -1;
}

static void write_commands(void)
{
	cancel_self();
	CHECK_EQ(move_qp(rig.qp, IBV_QPS_RESET), EIO);
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 4096, 0), EIO);
	CHECK_NULL(ibv_alloc_pd(rig.context), EIO);
}

CASE(a_command_that_is_a_write_completes, "stock=wrong")
{
	rig = RIG();
	send_commands_by_write(true);
	trigger_fault();
	check_held_off(write_commands);
	send_commands_by_write(false);
	check_traffic();
	rig_close(&rig);
}
