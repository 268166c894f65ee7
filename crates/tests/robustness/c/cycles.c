// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Creates, uses and destroys QPs on one CQ, and checks that the heap and the address space do not
 * grow. Now and then it also resets the QP, and makes and destroys every other kind of object.
 *
 * Usage: cycles CYCLES SUB_CQS polled|unpolled|unpolled-single-threaded
 */
#include <malloc.h>

#include "harness.h"
#include "puppet.h"

/* The cycles repeat with this period, so memory use after each period should be the same. */
enum { PERIOD = 250, CQ_DEPTH = 1024 };
/* malloc may round a block up, by what it finds free. */
enum { HEAP_SLACK = 1024, PAGE_SLACK = 64 };

static struct ibv_pd *pd;
static struct ibv_ah *ah;
static struct ibv_cq *cq;
static struct puppet_cq ring;
static bool polled;

static void use(struct ibv_qp *qp, unsigned sub_cq)
{
	struct ibv_sge sge = { 0 };
	struct puppet_qp puppet;
	struct ibv_wc wcs[2];

	ready_qp(qp);
	CHECK_OK(post_send(qp, 0, sge, ah, 0));
	CHECK_OK(post_recv(qp, 0, sge));
	/* A CQ that is never polled fills up, and stays so. */
	if (!polled && ring.written[sub_cq] == ring.depth)
		return;
	CHECK_OK(puppet_qp_attach(&puppet, qp));
	CHECK_EQ(puppet_complete_sends(&puppet, &ring, sub_cq), 1);
	CHECK_EQ(puppet_complete_recvs(&puppet, &ring, sub_cq, 0), 1);
	puppet_qp_reset(&puppet);
	if (polled)
		CHECK_EQ(ibv_poll_cq(cq, 2, wcs), 2);
}

static void cycle_other_objects(void)
{
	struct ibv_context *context = open_device();
	struct ibv_parent_domain_init_attr attr = {
		.pd = MUST(ibv_alloc_pd(context)),
		.td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 })),
	};
	struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(context, &attr));

	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(parent, &attr, sizeof(attr), 0))));
	CHECK_OK(ibv_destroy_ah(make_ah(parent)));
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(make_cq(context, 1))));
	CHECK_OK(ibv_destroy_comp_cntr(
		MUST(ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }))));
	CHECK_OK(ibv_dealloc_pd(parent));
	CHECK_OK(ibv_dealloc_td(attr.td));
	CHECK_OK(ibv_dealloc_pd(attr.pd));
	CHECK_OK(ibv_close_device(context));
}

static void run_period(void)
{
	for (int cycle = 0; cycle < PERIOD; cycle++) {
		struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 16 << cycle % 2, OPS_ALL);
		struct ibv_qp *qp = MUST(try_qp(&attr));

		if (cycle % 5 == 0)
			use(qp, cycle % ring.sub_cqs);
		if (cycle % 25 == 0) {
			CHECK_OK(move_qp(qp, IBV_QPS_RESET));
			use(qp, 0);
		}
		CHECK_OK(ibv_destroy_qp(qp));
	}
	cycle_other_objects();
}

struct usage {
	long heap_bytes, pages;
};

static struct usage usage(void)
{
	FILE *statm = MUST(fopen("/proc/self/statm", "r"));
	struct mallinfo2 heap = mallinfo2();
	struct usage now = { .heap_bytes = heap.uordblks + heap.hblkhd };

	CHECK_EQ(fscanf(statm, "%ld", &now.pages), 1);
	fclose(statm);
	return now;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 4);
	struct ibv_context *context = open_device();
	struct ibv_cq_init_attr_ex attr = {
		.cqe = CQ_DEPTH,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = strstr(argv[3], "single-threaded") ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0,
	};
	long cycles = atol(argv[1]), done, most_growth = 0;

	polled = !strcmp(argv[3], "polled");
	pd = MUST(ibv_alloc_pd(context));
	ah = make_ah(pd);
	cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(context, &attr)));
	CHECK_OK(puppet_cq_attach(&ring, cq, atoi(argv[2])));
	run_period();
	struct usage first = usage();

	for (done = 0; done < cycles;) {
		run_period();
		done += PERIOD;
		struct usage now = usage();
		long growth = now.heap_bytes - first.heap_bytes;

		if (growth > HEAP_SLACK || now.pages - first.pages > PAGE_SLACK)
			FAIL("after %ld cycles the heap has grown by %ld bytes, the process by %ld pages",
			     done, growth, now.pages - first.pages);
		most_growth = growth > most_growth ? growth : most_growth;
		if (done % 100000 == 0)
			fprintf(stderr, "%ld cycles, CQ %s\n", done, argv[3]);
	}
	printf("%ld cycles, CQ %s: the heap grew by at most %ld bytes\n", done, argv[3], most_growth);
	return 0;
}
