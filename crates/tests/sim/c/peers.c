/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Several processes on one fabric. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "support.h"

static void *shared(size_t length)
{
	return mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

CASE(a_killed_peer_loses_its_qp_and_takes_nobody_down)
{
	volatile uint32_t *victim = shared(sizeof(*victim));
	struct rig a = END(), stranger = END();
	pid_t child = fork();

	if (!child) {
		struct rig b = END();

		receive(&b, 0, 64);
		*victim = b.qp->qp_num;
		pause();
	}
	WAIT_UNTIL(*victim);
	/* A stopped process still has a working NIC. */
	CHECK_OK(kill(child, SIGSTOP));
	send_to(&a, *victim, 0, 64);
	EXPECT(&a, OK);
	send_to(&a, *victim, 0, 64);
	CHECK_OK(kill(child, SIGKILL));
	CHECK_EQ(waitpid(child, NULL, 0), child);
	EXPECT(&a, BAD_DEST_QP);
	send_to(&stranger, *victim, 0, 64);
	EXPECT(&stranger, BAD_DEST_QP);
	CHECK_EQ(END().qp->qp_num, *victim);
	rdma(&a, &stranger, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, OK);
}

CASE(dead_processes_give_their_objects_back, "max_qp=2 max_pd=2")
{
	for (int i = 0; i < 5; i++) {
		int status;

		if (!fork()) {
			END();
			END();
			_exit(0);
		}
		CHECK(wait(&status) > 0 && status == 0);
	}
}

enum { PROCESSES = 16, QPS_EACH = 8, QPS = PROCESSES * QPS_EACH, SIZE = 64 };

struct meeting {
	pthread_barrier_t barrier;
	uint32_t numbers[QPS];
};

/* Every QP sends to every QP a message that depends on both. */
static void take_part(struct meeting *meeting, int rank)
{
	struct rig end = END(.cq_depth = 2 * QPS_EACH * QPS);
	struct ibv_qp_init_attr_ex attr = qp_attr(end.pd, end.cq, QPS, OPS_SEND);
	struct ibv_qp *qps[QPS_EACH];
	size_t slot = 0;

	for (int i = 0; i < QPS_EACH; i++) {
		qps[i] = make_qp(&attr);
		meeting->numbers[rank * QPS_EACH + i] = qps[i]->qp_num;
		for (int from = 0; from < QPS; from++, slot += SIZE)
			CHECK_OK(post_recv(qps[i], slot, sge_at(end.mr, slot, SIZE)));
	}
	pthread_barrier_wait(&meeting->barrier);
	for (int i = 0; i < QPS_EACH; i++) {
		for (int to = 0; to < QPS; to++, slot += SIZE) {
			uint32_t number = meeting->numbers[to];

			fill_pattern(end.memory + slot, SIZE, qps[i]->qp_num << 8 | number);
			CHECK_OK(post_send(qps[i], 0, sge_at(end.mr, slot, SIZE), end.ah, number));
		}
	}
	static bool seen[256][256];

	for (int i = 0; i < 2 * QPS_EACH * QPS; i++) {
		struct ibv_wc wc = EXPECT(&end, OK);

		if (wc.opcode != IBV_WC_RECV)
			continue;
		CHECK(has_pattern(end.memory + wc.wr_id, SIZE, wc.src_qp << 8 | wc.qp_num));
		CHECK(!seen[wc.src_qp][wc.qp_num]);
		seen[wc.src_qp][wc.qp_num] = true;
	}
}

CASE(sixteen_processes_all_to_all, "--strict")
{
	struct meeting *meeting = shared(sizeof(*meeting));
	pthread_barrierattr_t attr;
	int status;

	pthread_barrierattr_init(&attr);
	pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&meeting->barrier, &attr, PROCESSES);
	for (int rank = 0; rank < PROCESSES; rank++) {
		if (!fork()) {
			take_part(meeting, rank);
			_exit(0);
		}
	}
	for (int rank = 0; rank < PROCESSES; rank++)
		CHECK(wait(&status) > 0 && status == 0);
}

/* The device's peak resident memory in KiB. It is this program's parent. */
static long device_memory(void)
{
	char path[64], line[128];
	long peak = 0;

	snprintf(path, sizeof(path), "/proc/%d/status", getppid());
	FILE *file = MUST(fopen(path, "r"));

	while (fgets(line, sizeof(line), file))
		sscanf(line, "VmHWM: %ld", &peak);
	fclose(file);
	CHECK(peak > 0);
	return peak;
}

CASE(memory_does_not_follow_what_was_sent)
{
	struct rig a = END(), b = END();
	long before = device_memory();

	for (int round = 0; round < 2000; round++) {
		for (int i = 0; i < 50; i++)
			rdma(&a, &b, IBV_WR_RDMA_WRITE, i || round % 16 ? 1024 : MEMORY);
		for (int i = 0; i < 50; i++)
			EXPECT(&a, OK);
	}
	CHECK(device_memory() - before < 2048);
}
