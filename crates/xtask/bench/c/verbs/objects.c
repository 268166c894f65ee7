/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What objects cost: the time to create one, and the memory that a QP keeps. */
#include <malloc.h>

#include "measure.h"
#include "requests.h"

/* Queues with locks, as a program gets them by default. */
static const struct queue_shape ORDINARY;

struct creation {
	const struct rig *rig;
	unsigned depth;
	struct ibv_cq_ex *cq;
	void *created;
};

static void open_context(void *argument)
{
	struct creation *job = argument;

	REQUIRE(job->created = ibv_open_device(job->rig->context->device));
}

static void new_cq(void *argument)
{
	struct creation *job = argument;

	job->created = create_cq(job->rig, job->depth, ORDINARY);
}

static void new_qp(void *argument)
{
	struct creation *job = argument;
	struct ibv_qp_cap cap = { .max_send_wr = job->depth, .max_recv_wr = job->depth };

	job->created = create_qp(job->rig, job->cq, &cap, ORDINARY);
}

static int close_context(void *context) { return ibv_close_device(context); }
static int destroy_cq(void *cq) { return ibv_destroy_cq(ibv_cq_ex_to_cq(cq)); }
static int destroy_qp(void *qp) { return ibv_destroy_qp(qp); }

static const struct object {
	const char *name;
	void (*create)(void *job);
	int (*destroy)(void *created);
} objects[] = {
	{ "context", open_context, close_context },
	{ "cq", new_cq, destroy_cq },
	{ "qp", new_qp, destroy_qp },
	{ 0 },
};

void time_creation(const struct rig *rig, const char *name, unsigned depth, unsigned rounds)
{
	struct creation job = { rig, depth, create_cq(rig, ROUND, ORDINARY), NULL };
	struct sample sample = { .operations = 1 };
	const struct object *object = objects;

	while (object->name && strcmp(object->name, name))
		object++;
	REQUIRE(object->name);
	object->create(&job);
	for (unsigned round = 0; round < rounds; round++) {
		REQUIRE(!object->destroy(job.created));
		measure_round(&sample, object->create, &job);
	}
	REQUIRE(!object->destroy(job.created));
	REQUIRE(!destroy_cq(job.cq));
	answer_time(&sample);
}

/* The heap in use, plus every private writable mapping beside it. Device rings are shared. */
static long private_bytes(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	struct mallinfo2 heap = mallinfo2();
	long data_kib = 0;
	char line[256];

	REQUIRE(status);
	while (fgets(line, sizeof(line), status))
		sscanf(line, "VmData: %ld", &data_kib);
	fclose(status);
	REQUIRE(data_kib);
	return data_kib * 1024 - (long)heap.fordblks;
}

static void stage_whole_queue(const struct rig *rig, struct ibv_qp_ex *qp, unsigned depth)
{
	ibv_wr_start(qp);
	for (unsigned i = 0; i < depth; i++) {
		qp->wr_id = i;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, rig->mr->lkey, (uintptr_t)rig->mr->addr, MESSAGE_BYTES);
		ibv_wr_set_ud_addr(qp, rig->ah, PEER_QP, QKEY);
	}
}

/* A provider that allocates late must have done so after this. */
static void run_largest_session(const struct rig *rig, struct ibv_qp *qp, unsigned depth)
{
	struct ibv_qp_ex *qp_ex = ibv_qp_to_qp_ex(qp);
	struct puppet_qp puppet;

	REQUIRE(!puppet_qp_attach(&puppet, qp));
	stage_whole_queue(rig, qp_ex, depth);
	ibv_wr_abort(qp_ex);
	REQUIRE(!puppet_pending(&puppet.sq));
	stage_whole_queue(rig, qp_ex, depth);
	REQUIRE(!ibv_wr_complete(qp_ex));
	REQUIRE(puppet_pending(&puppet.sq) == depth);
}

void weigh_qp(const struct rig *rig, struct ibv_qp_cap cap)
{
	/* Many, so that the allocator's caches and the growth of shared tables average out. */
	enum { QPS = 64 };
	struct ibv_cq_ex *cq = create_cq(rig, ROUND, ORDINARY);
	struct ibv_qp *qps[QPS];
	long before = private_bytes();

	for (unsigned i = 0; i < QPS; i++) {
		qps[i] = create_qp(rig, cq, &cap, ORDINARY);
		ready_qp(qps[i]);
		run_largest_session(rig, qps[i], cap.max_send_wr);
	}
	long growth = private_bytes() - before;

	for (unsigned i = 0; i < QPS; i++)
		REQUIRE(!destroy_qp(qps[i]));
	REQUIRE(!destroy_cq(cq));
	answer((double)growth / QPS, QPS);
}
