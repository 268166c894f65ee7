/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Measures the resident memory of contexts with their CQs and QPs. The rings are the device's, and are not counted. */
#include <sys/prctl.h>

#include "rig.h"

enum { MAX_QPS = 256 };

static struct rig rigs[MAX_QPS];
static struct puppet_cq nic_cqs[MAX_QPS];
static size_t rig_count;

static long resident_bytes(void)
{
	FILE *file = MUST(fopen("/proc/self/smaps_rollup", "r"));
	char line[256];
	long kib;

	do
		MUST(fgets(line, sizeof(line), file));
	while (sscanf(line, "Anonymous: %ld", &kib) != 1);
	fclose(file);
	return kib * 1024;
}

/* The QPs are shared out among the CQs. They use the first rig's memory and address, which the NIC here ignores. */
static void add_context(const struct rig *first, uint32_t cqs, uint32_t qps, uint32_t depth)
{
	struct rig rig = { .context = MUST(ibv_open_device(first->context->device)), .mr = first->mr, .ah = first->ah };

	rig.pd = MUST(ibv_alloc_pd(rig.context));
	for (uint32_t cq = 0; cq < cqs; cq++) {
		rig.cqx = make_cq(rig.context, 2 * depth);
		rig.cq = ibv_cq_ex_to_cq(rig.cqx);
		for (uint32_t qp = cq; qp < qps; qp += cqs) {
			CHECK(rig_count < MAX_QPS);
			rig_add_qp(&rig, qp_attr(rig.pd, rig.cq, depth, OPS_ALL), NULL);
			rigs[rig_count++] = rig;
		}
	}
}

/* Passes `count` requests through each queue, `in_flight` at a time. */
static void use_queues(uint32_t count, uint32_t in_flight)
{
	struct puppet_cq *nic_cq = nic_cqs;

	for (struct rig *rig = rigs; rig < rigs + rig_count; rig++) {
		nic_cq += rig > rigs && rig->cq != rig[-1].cq;
		if (!nic_cq->ring)
			CHECK_OK(puppet_cq_attach(nic_cq, rig->cq, 1));
		for (uint32_t done = 0; done < count; done += in_flight) {
			for (uint32_t i = 0; i < in_flight; i++) {
				variant.extended = (done + i) % 2;
				CHECK_OK(rig_send(rig, 1));
				CHECK_OK(rig_recv(rig, 1));
			}
			CHECK_EQ(puppet_complete_sends(&rig->nic, nic_cq, 0), in_flight);
			CHECK_EQ(puppet_complete_recvs(&rig->nic, nic_cq, 0, 8), in_flight);
			for (uint32_t i = 0; i < 2 * in_flight; i++)
				CHECK_OK(rig_poll(rig, &(struct ibv_wc){ 0 }));
		}
	}
}

/* Prints `STAGE BYTES`, for one context. Several are made, so that whole pages do not blur the figure. */
CASE(resident)
{
	const uint32_t contexts = setting("contexts"), depth = setting("depth");

	CHECK_OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	struct rig first = rig_open();

	memset(rigs, 0, sizeof(rigs));
	memset(nic_cqs, 0, sizeof(nic_cqs));
	long before = resident_bytes();

	for (uint32_t i = 0; i < contexts; i++)
		add_context(&first, setting("cqs"), setting("qps"), depth);
	long idle = resident_bytes();

	use_queues(depth, 1);
	long lapped = resident_bytes();

	use_queues(depth, depth);
	long filled = resident_bytes();

	printf("idle %ld\nlapped %ld\nfilled %ld\n", (idle - before) / contexts, (lapped - before) / contexts,
	       (filled - before) / contexts);
}
