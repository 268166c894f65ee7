// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

/*
 * Jobs for `efa-doctor inspect`. Each case gets into one state, and then runs the shell command in
 * $EFA_TEST_command with its own process id in $JOB. It exits with that command's status.
 */
#include "rig.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

/* Calls `meanwhile`, unless it is NULL, again and again while the command runs. */
static _Noreturn void be_inspected(void (*meanwhile)(struct rig *), struct rig *rig)
{
	char pid[16];
	int status;

	/* Where Yama is in force, a child may not otherwise read its parent. */
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	snprintf(pid, sizeof(pid), "%d", getpid());
	CHECK_OK(setenv("JOB", pid, 1));
	pid_t child = fork();

	if (!child) {
		execl("/bin/sh", "sh", "-c", MUST(getenv("EFA_TEST_command")), NULL);
		_exit(127);
	}
	while (waitpid(child, &status, meanwhile ? WNOHANG : 0) == 0) {
		meanwhile(rig);
		usleep(500);
	}
	CHECK(WIFEXITED(status));
	exit(WEXITSTATUS(status));
}

static void post_receives(struct rig *rig, int count)
{
	for (int i = 0; i < count; i++)
		CHECK_OK(rig_recv(rig, i));
}

/* Sends one message to the rig itself, and polls both completions. */
static void exchange(struct rig *rig)
{
	post_receives(rig, 1);
	CHECK_OK(rig_send(rig, 0));
	CHECK_OK(rig_wait(rig).status);
	CHECK_OK(rig_wait(rig).status);
}

/* Posts a send from a rig to itself. A counter shows when it is done, with no need to poll. */
static void send_without_polling(struct rig *rig, uint64_t total)
{
	uint64_t count;

	CHECK_OK(rig_send(rig, total));
	WAIT_UNTIL(!ibv_read_comp_cntr(rig->counter, &count) && count == 2 * total);
}

/* The rings have gone round several times, and 5 receives wait for messages. */
CASE(idle)
{
	struct rig rig = RIG(.depth = 16, .cq_depth = 32);

	post_receives(&rig, 5);
	for (int i = 0; i < 50; i++)
		exchange(&rig);
	be_inspected(NULL, NULL);
}

CASE(busy)
{
	struct rig rig = RIG(.cq_depth = 4096);

	post_receives(&rig, 4);
	be_inspected(exchange, &rig);
}

/* One QP has 3 sends for another, which has taken 1 message and has no more receives. */
CASE(missing_receive)
{
	struct rig sender, receiver;

	rig_pair(&sender, &receiver, 16);
	post_receives(&sender, 2);
	post_receives(&receiver, 1);
	CHECK_OK(rig_send(&sender, 0));
	rig_expect(&sender, 0);
	rig_expect(&receiver, 0);
	CHECK_OK(rig_send_batch(&sender, 1, 3));
	be_inspected(NULL, NULL);
}

/* Of 8 receives 3 have completed, as have 3 sends. Nobody polls. */
static _Noreturn void neglect_completions(void (*meanwhile)(struct rig *))
{
	struct rig rig = RIG(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_SEND | IBV_QP_ATTACH_COMP_CNTR_OP_RECV);

	post_receives(&rig, 8);
	for (int i = 1; i <= 3; i++)
		send_without_polling(&rig, i);
	be_inspected(meanwhile, &rig);
}

CASE(unpolled)
{
	neglect_completions(NULL);
}

static void compute(__attribute__((unused)) struct rig *rig)
{
	for (clock_t end = clock() + CLOCKS_PER_SEC / 20; clock() < end;)
		;
}

CASE(computing)
{
	neglect_completions(compute);
}

/* It sleeps nearly all the time, as one that waits for a disk does. */
static void save(__attribute__((unused)) struct rig *rig)
{
	static char data[1 << 20];
	int file = open("/dev/null", O_WRONLY | O_CLOEXEC);

	CHECK(write(file, data, sizeof(data)) == sizeof(data) && !close(file));
	usleep(20000);
}

CASE(saving)
{
	neglect_completions(save);
}

/* One QP works, while the send of another finds no receive. */
CASE(partly_stuck)
{
	struct rig busy = RIG(0), stuck = RIG(0);

	CHECK_OK(rig_send(&stuck, 0));
	be_inspected(exchange, &busy);
}

/* One send ends as the run's fault says, or with RNR. */
CASE(failed_send)
{
	struct rig sender = RIG(.limit_retries = true), receiver = RIG(0);

	sender.peer = receiver.qp->qp_num;
	post_receives(&sender, 1);
	CHECK_OK(rig_send(&sender, 0));
	CHECK(rig_wait(&sender).status != IBV_WC_SUCCESS);
	rig_close(&receiver);
	be_inspected(NULL, NULL);
}

/* The first send ends as the run's fault says, and a later one succeeds. */
CASE(recovered)
{
	struct rig rig = RIG(0);

	CHECK_OK(rig_send(&rig, 0));
	CHECK(rig_wait(&rig).status != IBV_WC_SUCCESS);
	exchange(&rig);
	post_receives(&rig, 1);
	be_inspected(NULL, NULL);
}

/* One QP is reset with requests outstanding, one is in the error state, and one is destroyed. */
CASE(states)
{
	struct rig reset = RIG(0), failed = RIG(.datagram = true, .device = 1), gone = RIG(0);

	post_receives(&reset, 7);
	rig_reset_qp(&reset);
	post_receives(&reset, 2);
	CHECK_OK(move_qp(failed.qp, IBV_QPS_ERR));
	rig_close(&gone);
	be_inspected(NULL, NULL);
}

/* Posts 2 receives by writing the ring and the doorbell itself, and 2 messages use them up. */
CASE(direct)
{
	struct rig receiver = RIG(0), sender = RIG(0);
	struct efadv_wq_attr send_queue, receive_queue;
	struct efadv_cq_attr cq;

	CHECK_OK(efadv_query_qp_wqs(receiver.qp, &send_queue, &receive_queue, sizeof(send_queue)));
	CHECK_OK(efadv_query_cq(receiver.cq, &cq, sizeof(cq)));
	volatile uint64_t *descriptor = (uint64_t *)receive_queue.buffer;

	for (uint64_t id = 0; id < 2; id++) {
		/* The address; then the id, the length, the key, and the flags FIRST and LAST. */
		*descriptor++ = (uintptr_t)receiver.memory;
		*descriptor++ = id | 64 << 16 | (uint64_t)receiver.mr->lkey << 32 | 3ULL << 62;
	}
	/* Where the kernel lets nobody read a write-only mapping, the ring is made readable. */
	int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);

	if (pread(memory, &(char){ 0 }, 1, (off_t)receive_queue.buffer) != 1)
		CHECK_OK(mprotect(receive_queue.buffer, receive_queue.num_entries * receive_queue.entry_size,
				  PROT_READ | PROT_WRITE));
	__atomic_store_n(receive_queue.doorbell, 2, __ATOMIC_RELEASE);
	sender.peer = receiver.qp->qp_num;
	for (int i = 0; i < 2; i++) {
		CHECK_OK(rig_send(&sender, i));
		rig_expect(&sender, i);
	}
	rig_close(&sender);
	be_inspected(NULL, NULL);
}

static void send_again_when_done(struct rig *rig)
{
	struct ibv_wc wc;

	if (!rig_poll(rig, &wc))
		CHECK_OK(rig_send(rig, 0));
}

/* Sends datagrams again and again to a QP that has no receives. */
CASE(dropping)
{
	struct rig receiver = RIG(.datagram = true), sender = RIG(.datagram = true);

	sender.peer = receiver.qp->qp_num;
	CHECK_OK(rig_send(&sender, 0));
	rig_expect(&sender, 0);
	CHECK_OK(rig_send(&sender, 0));
	be_inspected(send_again_when_done, &sender);
}

/* Sends to the second device again and again. The command is to cut the path to it. */
CASE(cut_off)
{
	struct rig sender = RIG(0), receiver = RIG(.device = 1);
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(receiver.context, 1, 0, &attr.grh.dgid));
	sender.ah = MUST(ibv_create_ah(sender.pd, &attr));
	sender.peer = receiver.qp->qp_num;
	post_receives(&sender, 1);
	post_receives(&receiver, 1);
	CHECK_OK(system("\"$EFA_TEST_sim\" ctl partition local/0 local/1"));
	CHECK_OK(rig_send(&sender, 0));
	be_inspected(send_again_when_done, &sender);
}

/* Both QPs are sound, though neither has a receive: one is idle, and the other takes unsolicited writes. */
CASE(without_receives)
{
	struct rig idle = RIG(0), target = RIG(.efa_flags = EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV);

	CHECK(idle.qp && target.qp);
	be_inspected(NULL, NULL);
}

/* Leaves completions unpolled and a send without its receive for 3 s, again and again. */
static void take_a_slow_step(struct rig *rig)
{
	post_receives(rig, 1);
	CHECK_OK(rig_send_batch(rig, 0, 2));
	sleep(3);
	post_receives(rig, 1);
	for (int i = 0; i < 4; i++)
		CHECK_OK(rig_wait(rig).status);
}

CASE(slow_steps)
{
	struct rig rig = RIG(0);

	be_inspected(take_a_slow_step, &rig);
}

/* Stops the NIC's firmware, and posts 2 RDMA writes. */
CASE(firmware_hang)
{
	struct rig rig = RIG(0);

	CHECK_OK(system("\"$EFA_TEST_sim\" ctl fault firmware-hang"));
	ibv_wr_start(rig.qpx);
	for (int i = 0; i < 2; i++) {
		ibv_wr_rdma_write(rig_wr(&rig, i), rig.mr->rkey, (uintptr_t)rig.memory);
		rig_wr_sge(&rig, 64, 8);
		rig_wr_address(&rig);
	}
	CHECK_OK(ibv_wr_complete(rig.qpx));
	be_inspected(NULL, NULL);
}

/* After $EFA_TEST_polled messages that are polled, $EFA_TEST_unpolled more complete on a CQ of 16. */
CASE(overrun)
{
	struct rig sender = RIG(.cq_depth = 16), receiver = RIG(0);
	uint64_t polled = setting("polled");

	sender.peer = receiver.qp->qp_num;
	for (uint64_t i = 0; i < polled + setting("unpolled"); i++) {
		post_receives(&receiver, 1);
		CHECK_OK(rig_send(&sender, i));
		CHECK_OK(rig_wait(&receiver).status);
		if (i < polled)
			rig_expect(&sender, i);
	}
	post_receives(&receiver, 1);
	be_inspected(NULL, NULL);
}

CASE(open_session)
{
	struct rig rig = RIG(0);

	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 0);
	rig_wr_send(&rig, 1);
	be_inspected(NULL, NULL);
}

/* Each QP has one send waiting for most of its short life, with the same number and addresses as the last. */
static void live_briefly(__attribute__((unused)) struct rig *unused)
{
	struct rig rig = RIG(0);

	CHECK_OK(rig_send(&rig, 0));
	usleep(200000);
	rig_close(&rig);
}

CASE(reusing)
{
	struct rig rig = rig_open();

	be_inspected(live_briefly, &rig);
}

/* The rings of the CQs before the stuck QP's take more than 1 GiB. */
CASE(many_cqs)
{
	struct rig rig = rig_open();

	for (int i = 0; i < 1088; i++)
		MUST(ibv_create_cq(rig.context, 32768, NULL, NULL, 0));
	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &(struct ibv_cq_init_attr_ex){ .cqe = 32768 })));
	rig_add_qp(&rig, rig_qp_attr(&rig, 16), NULL);
	CHECK_OK(rig_send(&rig, 0));
	be_inspected(NULL, NULL);
}

/* A child without `exec` keeps stale counts, while the rings that it shares move on. */
CASE(forked)
{
	struct rig rig = RIG(.cq_depth = 16);
	char pid[16];
	pid_t child = fork();

	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
		for (;;)
			pause();
	}
	snprintf(pid, sizeof(pid), "%d", child);
	CHECK_OK(setenv("CHILD", pid, 1));
	post_receives(&rig, 1);
	be_inspected(exchange, &rig);
}

static void create_and_destroy(struct rig *rig)
{
	struct rig other = RIG(.depth = 16);

	exchange(&other);
	rig_close(&other);
	rig_reset_qp(rig);
}

CASE(churning)
{
	struct rig rig = RIG(0);

	be_inspected(create_and_destroy, &rig);
}

static void *outlive_main_thread(void *main_thread)
{
	CHECK_OK(pthread_join(*(pthread_t *)main_thread, NULL));
	be_inspected(NULL, NULL);
}

CASE(without_main_thread)
{
	static pthread_t main_thread, other;
	struct rig rig = RIG(0);

	post_receives(&rig, 3);
	main_thread = pthread_self();
	CHECK_OK(pthread_create(&other, NULL, outlive_main_thread, &main_thread));
	pthread_exit(NULL);
}

CASE(second_library)
{
	MUST(dlopen(MUST(getenv("EFA_TEST_library")), RTLD_NOW));
	be_inspected(NULL, NULL);
}

/* Only root may read such a process. */
CASE(unreadable)
{
	CHECK_OK(prctl(PR_SET_DUMPABLE, 0));
	be_inspected(NULL, NULL);
}

/* A root record like the provider's, once a case has completed its magic. */
static volatile struct {
	char magic[16];
	uint32_t version;
	char release[28];
	uint64_t unlisted, contexts[505];
} root = { "?ibefa-rs\0root\xef\xa0", 2, "9.9\033[2J", 0, { 0 } };

CASE(later_records)
{
	root.magic[0] = 'l';
	root.version = 3;
	be_inspected(NULL, NULL);
}

static volatile uint64_t garbage[512];

/* Fills the records with pointers to each other, small and huge numbers, and wild addresses. */
static void scramble(__attribute__((unused)) struct rig *rig)
{
	for (size_t i = 0; i < ARRAY_SIZE(garbage); i++) {
		uint64_t choices[] = {
			0, random() % 4, 1ULL << random() % 64, UINT64_MAX - random() % 64,
			(1ULL << (32 + random() % 8)) | random() % 4, (uintptr_t)&garbage[i],
		};

		garbage[i] = random() % 2 ? choices[random() % ARRAY_SIZE(choices)] :
					    (uintptr_t)&garbage[random() % ARRAY_SIZE(garbage)];
	}
	root.contexts[0] = (uintptr_t)&garbage[random() % ARRAY_SIZE(garbage)];
}

CASE(damaged_records)
{
	root.magic[0] = 'l';
	be_inspected(scramble, NULL);
}
