/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "support.h"

CASE(status_on_the_nth_request, "--fault=status:code=unresponsive,nth=3")
{
	struct rig a = END(), b = END();

	for (int i = 1; i <= 5; i++) {
		memset(a.memory, i, 8);
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 8);
		EXPECT(&a, i == 3 ? UNRESPONSIVE : OK);
		CHECK_EQ(b.memory[0], i == 3 ? 2 : i);
	}
}

/* Prints which requests failed, for the test of seeds. */
CASE(status_on_a_share, "--fault=status:code=77,share=0.25")
{
	struct rig a = END(), b = END();
	int failed = 0;

	for (int i = 0; i < 400; i++) {
		rdma(&a, &b, IBV_WR_RDMA_READ, 8);
		if (wait_wc(a.cq).vendor_err == 77) {
			printf("%d ", i);
			failed++;
		}
	}
	CHECK(failed > 60 && failed < 140);
}

CASE(loss_hits_datagrams_alone, "--fault=ud-loss:nth=2")
{
	struct rig reliable = END(), a = END(.datagram = true), b = END(.datagram = true);

	rdma(&reliable, &reliable, IBV_WR_RDMA_READ, 8);
	EXPECT(&reliable, OK);
	for (int i = 1; i <= 3; i++) {
		receive(&b, 0, 64);
		send_to(&a, b.qp->qp_num, 0, i);
		EXPECT(&a, OK);
	}
	CHECK_EQ(EXPECT(&b, OK).byte_len, 41);
	CHECK_EQ(EXPECT(&b, OK).byte_len, 43);
}

CASE(a_send_that_timed_out_may_have_arrived, "--fault=ack-loss:nth=1")
{
	struct rig a = END(), b = END();

	for (int attempt = 0; attempt < 2; attempt++) {
		receive(&b, 0, 64);
		send_to(&a, b.qp->qp_num, 0, 64);
		EXPECT(&a, attempt ? OK : UNRESPONSIVE);
		EXPECT(&b, OK);
	}
	CHECK_POLL(&b, ENOENT);
}

CASE(delay, "--fault=delay:time=200ms")
{
	struct rig a = END();
	double start = seconds_now();

	rdma(&a, &a, IBV_WR_RDMA_READ, 8);
	EXPECT(&a, OK);
	CHECK(seconds_now() - start >= 0.2);
}

CASE(counter_lag, "--fault=counter-lag:time=200ms")
{
	struct rig a = END(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_READ);
	double start = seconds_now();

	CHECK_OK(ibv_set_comp_cntr(a.counter, 10));
	rdma(&a, &a, IBV_WR_RDMA_READ, 8);
	WAIT_UNTIL(count_of(a.counter) != 0);
	CHECK(seconds_now() - start >= 0.2);
	WAIT_UNTIL(count_of(a.counter) == 11);
}

CASE(nth_command_fails_and_changes_nothing, "--fault=command:name=alloc-pd,nth=2,errno=EBUSY max_pd=2")
{
	struct ibv_context *context = open_device();

	MUST(ibv_alloc_pd(context));
	CHECK_NULL(ibv_alloc_pd(context), EBUSY);
	MUST(ibv_alloc_pd(context));
	CHECK_NULL(ibv_alloc_pd(context), ENOMEM);
}

CASE(firmware_hangs_after_a_time, "--devices=2 --fault=firmware-hang:after=100ms,device=1")
{
	double start = seconds_now();
	struct ibv_context *context = open_device_at(1);

	for (struct ibv_pd *pd; (pd = ibv_alloc_pd(context)); usleep(1000))
		CHECK_OK(ibv_dealloc_pd(pd));
	CHECK((errno == ETIME || errno == ENODEV) && seconds_now() - start >= 0.1);
	MUST(ibv_alloc_pd(open_device()));
}

CASE(firmware_hangs_and_nobody_is_told, "--devices=2 --fault=firmware-hang:request=2")
{
	struct rig hung = END(), other = END(.device = 1);
	struct ibv_port_attr port;

	hung.ah = ah_to(&hung, &other);
	other.ah = ah_to(&other, &hung);
	rdma(&other, &hung, IBV_WR_RDMA_READ, 8);
	EXPECT(&other, OK);
	rdma(&other, &hung, IBV_WR_RDMA_READ, 8);
	EXPECT(&other, UNRESPONSIVE);
	CHECK_NULL(ibv_alloc_pd(hung.context), ETIME);
	CHECK_NULL(ibv_alloc_pd(hung.context), ENODEV);
	CHECK_EQ(driver_counter("no_completion_cmds"), 1);
	/* The driver answers this one itself. */
	CHECK_OK(ibv_query_port(hung.context, 1, &port));
	CHECK_EQ(poll(&(struct pollfd){ hung.context->async_fd, POLLIN, 0 }, 1, 0), 0);
}

CASE(the_page_budget_runs_out, "page_budget=5")
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	size_t page = sysconf(_SC_PAGESIZE);
	struct ibv_mr *three = make_mr(pd, 3 * page, 0);
	uint8_t *memory = three->addr;
	/* Two bytes, on two pages. */
	struct ibv_mr *two = MUST(ibv_reg_mr(pd, memory + page - 1, 2, 0));

	CHECK_NULL(ibv_reg_mr(pd, memory, 1, 0), ENOMEM);
	CHECK_OK(ibv_dereg_mr(two));
	MUST(ibv_reg_mr(pd, memory, 2 * page, 0));
}

static void *reserve(size_t length, int flags)
{
	void *memory = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

CASE(a_nic_holds_25165824_pages)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	size_t half = 25165824 / 2 * 4096ul;
	void *memory = reserve(half, 0);

	CHECK_OK(madvise(memory, half, MADV_NOHUGEPAGE));
	for (int i = 0; i < 2 * sysconf(_SC_PAGESIZE) / 4096; i++)
		MUST(ibv_reg_mr(pd, memory, half, 0));
	CHECK_NULL(ibv_reg_mr(pd, memory, 1, 0), ENOMEM);
}

CASE(a_huge_page_counts_once, "page_budget=40")
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	/* The pages need not exist, since nothing touches them. */
	void *huge = reserve(64 << 20, MAP_HUGETLB | 21 << MAP_HUGE_SHIFT);

	MUST(ibv_reg_mr(pd, huge, 64 << 20, 0));
	MUST(ibv_reg_mr(pd, huge, 16 << 20, 0));
	CHECK_NULL(ibv_reg_mr(pd, huge, 2 << 20, 0), ENOMEM);
}

CASE(ahs_for_one_address_share_one_of_the_devices, "--devices=2 max_ah=1")
{
	struct rig a = END(), b = END(.device = 1);
	struct ibv_ah_attr other = { .is_global = 1, .port_num = 1 };

	for (int i = 0; i < 1025; i++)
		CHECK_EQ(ah_number(make_ah(a.pd)), ah_number(a.ah));
	CHECK_OK(ibv_query_gid(b.context, 1, 0, &other.grh.dgid));
	CHECK_NULL(ibv_create_ah(a.pd, &other), ENOMEM);
}

/* Its test makes it root of a user namespace. */
CASE(locked_memory_runs_out, "manual")
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 1, 1 }));
	CHECK_NULL(ibv_reg_mr(pd, &pd, 1, 0), ENOMEM);
}

CASE(contexts_run_out, "max_contexts=2")
{
	struct ibv_context *first = open_device(), *second = open_device();

	CHECK_NULL(ibv_open_device(first->device), ENOMEM);
	CHECK_OK(ibv_close_device(second));
	MUST(ibv_open_device(first->device));
}
