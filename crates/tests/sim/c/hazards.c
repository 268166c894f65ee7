/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The edges of the hazards, and of counting polls. The plain cases are in the gallery. */
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>

#include "support.h"

enum { PAGES = 4 };

static size_t page(void)
{
	return sysconf(_SC_PAGESIZE);
}

/* An end whose region is a mapping of its own: of `file`, or with -1 a private one. */
static struct rig mapped_end(int file)
{
	struct rig end = END();
	int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;

	end.memory = mmap(NULL, PAGES * page(), PROT_READ | PROT_WRITE, flags, file, 0);
	end.mr = MUST(ibv_reg_mr(end.pd, end.memory, PAGES * page(), ACCESS_ALL));
	return end;
}

CASE(an_unmapped_source_sends_nothing, "=> stale-registration: send")
{
	struct rig b = END(), a = mapped_end(-1);

	CHECK_OK(munmap(a.memory, PAGES * page()));
	CHECK_NULL(ibv_reg_mr(a.pd, a.memory, 1, 0), EFAULT);
	receive(&b, 0, 64);
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, BAD_LKEY);
	CHECK_POLL(&b, ENOENT);
}

CASE(discarded_pages_get_no_message, "=> stale-registration: receive")
{
	struct rig a = END(), b = mapped_end(-1);

	CHECK_OK(madvise(b.memory, page(), MADV_DONTNEED));
	memset(a.memory, 1, 64);
	receive(&b, 0, 64);
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&b, BAD_LKEY);
	EXPECT(&a, BAD_RESPONSE);
	CHECK(all_bytes_are(b.memory, 64, 0));
}

CASE(only_the_replaced_pages_of_a_region_are_stale, "=> stale-registration: a peer's read")
{
	struct rig a = END(), b = mapped_end(-1);

	mmap(b.memory + page(), page(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	rdma(&a, &b, IBV_WR_RDMA_READ, page());
	EXPECT(&a, OK);
	rdma(&a, &b, IBV_WR_RDMA_READ, page() + 1);
	EXPECT(&a, BAD_RKEY);
}

static void *read_into_a_heap_that_shrank_and_grew(void *unused)
{
	enum { SIZE = 1 << 20 };
	struct rig a = END(), b = END();

	CHECK(mallopt(M_MMAP_THRESHOLD, 2 * SIZE) && mallopt(M_TRIM_THRESHOLD, 0));
	uint8_t *block = MUST(malloc(SIZE));

	a.memory = block + SIZE / 2;
	a.mr = MUST(ibv_reg_mr(a.pd, a.memory, 64, ACCESS_ALL));
	free(block);
	MUST(malloc(SIZE));
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, BAD_LKEY);
	return unused;
}

/* glibc would give this thread a heap of its own. */
CASE(a_heap_that_shrank_and_grew_is_stale, "=> stale-registration: read")
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, read_into_a_heap_that_shrank_and_grew, NULL));
	CHECK_OK(pthread_join(thread, NULL));
}

static void *attach_new_segment(void *at)
{
	int segment = shmget(IPC_PRIVATE, page(), 0600);
	void *memory = shmat(segment, at, 0);

	CHECK_OK(shmctl(segment, IPC_RMID, NULL));
	return memory;
}

CASE(another_shared_segment_is_stale, "=> stale-registration: read")
{
	struct rig a = END(), b = END();

	a.memory = attach_new_segment(NULL);
	a.mr = MUST(ibv_reg_mr(a.pd, a.memory, 64, ACCESS_ALL));
	CHECK_OK(shmdt(a.memory));
	CHECK(attach_new_segment(a.memory) == a.memory);
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, BAD_LKEY);
}

CASE(a_dmabuf_that_was_cut_short_fails, "=> stale-registration: a peer's read")
{
	struct rig a = END(), b = END();
	int file = memfd_create("dmabuf", 0);

	CHECK_OK(ftruncate(file, 4096));
	b.mr = MUST(ibv_reg_dmabuf_mr(b.pd, 0, 4096, 0, file, ACCESS_ALL));
	b.memory = NULL;
	CHECK_OK(ftruncate(file, 0));
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, BAD_RKEY);
}

CASE(the_same_shared_pages_and_protected_ones_are_not_stale, "--strict")
{
	int file = memfd_create("shared", 0);

	CHECK_OK(ftruncate(file, PAGES * page()));
	struct rig a = END(), ends[] = { mapped_end(file), mapped_end(-1) };

	CHECK_OK(madvise(ends[0].memory, page(), MADV_DONTNEED));
	mmap(ends[0].memory, page(), PROT_READ, MAP_SHARED | MAP_FIXED, file, 0);
	CHECK_OK(mprotect(ends[0].memory, page(), PROT_READ | PROT_WRITE));
	CHECK_OK(mprotect(ends[1].memory, page(), PROT_READ));
	fill_pattern(a.memory, 64, 1);
	for (int i = 0; i < 2; i++) {
		rdma(&a, &ends[i], IBV_WR_RDMA_WRITE, 64);
		EXPECT(&a, OK);
		CHECK(has_pattern(ends[i].memory, 64, 1));
	}
}

/* The tests of reports run this too. It prints the address that the hazard must give. */
CASE(one_completion_is_taken_for_two, "--strict => QP 0: source-changed: write")
{
	struct rig a = END(), b = END();

	for (int round = 1; round <= 3; round++) {
		for (int i = 0; i < 2; i++)
			rdma(&a, &b, IBV_WR_RDMA_WRITE, 64);
		settle(&a);
		EXPECT(&a, OK);
		a.memory[7] = round;
		EXPECT(&a, OK);
	}
	fprintf(stderr, "changed %lu\n", (uintptr_t)a.memory + 7);
}

/* Only 16 KiB of the buffer are sampled at a time, and must not always be the same ones. */
CASE(one_byte_of_a_large_source, "--strict --seed=1 => source-changed: write")
{
	struct rig a = END(), b = END();

	for (int round = 0; round < 100; round++) {
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 64 << 10);
		a.memory[2000]++;
		EXPECT(&a, OK);
	}
}

/* The mistake is made once, at the end of a burst, where the second run of checked calls has begun. */
CASE(a_mistake_late_in_a_long_run, "--strict => source-changed: send")
{
	enum { BURST = 64, BURSTS = 131072 / (2 * BURST) };
	struct rig a = END(.datagram = true);

	for (int burst = 0; burst <= BURSTS; burst++) {
		for (int i = 0; i < BURST; i++)
			CHECK_OK(post_send(a.qp, i, sge_at(a.mr, i, 1), a.ah, 200));
		settle(&a);
		for (int i = 0; i < BURST - 1; i++)
			EXPECT(&a, OK);
		a.memory[BURST - 1] = burst == BURSTS;
		EXPECT(&a, OK);
	}
}

CASE(a_source_is_watched_on_two_sub_cqs, "--strict sub_cqs=2 => source-changed: write")
{
	struct rig a = END(), b = END();

	for (int round = 0; round < 3; round++) {
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 64);
		settle(&a);
		a.memory[0] = round == 2;
		EXPECT(&a, OK);
	}
}

CASE(a_source_is_watched_on_the_direct_path, "--strict => source-changed: send")
{
	struct rig a = END(), b = END();
	uint32_t wqe[16], buffer[] = { 8, a.mr->lkey, (uintptr_t)a.memory, (uintptr_t)a.memory >> 32 };

	plain_wqe(&a, (uint8_t *)wqe);
	wqe[1] = b.qp->qp_num | 1 << 16;
	memcpy(&wqe[8], buffer, sizeof(buffer));
	post_raw(&a, (uint8_t *)wqe);
	settle(&a);
	a.memory[0] = 1;
	receive(&b, 0, 8);
	EXPECT(&b, OK);
}

CASE(a_waiting_send_loses_its_region, "--strict => deregistered-early: send")
{
	struct rig a = END(), b = END();

	send_to(&a, b.qp->qp_num, 0, 64);
	CHECK_OK(ibv_dereg_mr(a.mr));
	EXPECT(&a, BAD_LKEY);
}

CASE(a_counter_or_a_stopped_qp_also_gives_a_buffer_back, "--strict")
{
	struct rig counted = END(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE), stopped = END(), b = END();

	rdma(&counted, &b, IBV_WR_RDMA_WRITE, 64);
	WAIT_UNTIL(count_of(counted.counter) == 1);
	counted.memory[0] = 1;
	EXPECT(&counted, OK);
	rdma(&stopped, &b, IBV_WR_RDMA_WRITE, 64);
	CHECK_OK(ibv_destroy_qp(stopped.qp));
	CHECK_OK(ibv_dereg_mr(stopped.mr));
}

CASE(rdma_with_no_buffer_fails, "--strict => unproven-request: write 0x0 has no local buffer")
{
	struct rig a = END();
	uint8_t wqe[64];

	plain_wqe(&a, wqe);
	wqe[2] |= 2;
	post_raw(&a, wqe);
	EXPECT(&a, BAD_LKEY);
}

CASE(an_unsignalled_request, "--strict => asks for no completion")
{
	struct rig a = END();
	uint8_t wqe[64];

	plain_wqe(&a, wqe);
	wqe[3] &= ~0x10;
	post_raw(&a, wqe);
	settle(&a);
}

enum { THREADS = 3, SLOTS = 16, ROUNDS = 3000 };

static struct rig shared;
static int rounds_left = ROUNDS - SLOTS;

static void send_slot(uint64_t slot)
{
	shared.memory[64 * slot]++;
	CHECK_OK(post_send(shared.qp, slot, sge_at(shared.mr, 64 * slot, 64), shared.ah, 200));
}

static void *refill_what_completes(void *unused)
{
	struct ibv_wc wc;

	while (__atomic_load_n(&rounds_left, __ATOMIC_RELAXED) > 0)
		if (ibv_poll_cq(shared.cq, 1, &wc) == 1 && __atomic_fetch_sub(&rounds_left, 1, __ATOMIC_RELAXED) > 0)
			send_slot(wc.wr_id);
	return unused;
}

CASE(threads_that_share_a_full_cq_raise_no_alarm, "--strict")
{
	pthread_t threads[THREADS];

	shared = END(.cq_depth = SLOTS, .datagram = true);
	for (int slot = 0; slot < SLOTS; slot++)
		send_slot(slot);
	for (int i = 0; i < THREADS; i++)
		CHECK_OK(pthread_create(&threads[i], NULL, refill_what_completes, NULL));
	for (int i = 0; i < THREADS; i++)
		CHECK_OK(pthread_join(threads[i], NULL));
}

/* Fills a CQ of 8 and empties it, in poll sessions that report no consumer index. */
static void four_laps(struct rig *end)
{
	for (int lap = 0; lap < 4; lap++) {
		int polled = 1;

		for (int i = 0; i < 8; i++) {
			send_to(end, 200, 0, 1);
			settle(end);
		}
		CHECK_OK(start_poll(end->cqx));
		while (!ibv_next_poll(end->cqx))
			polled++;
		ibv_end_poll(end->cqx);
		CHECK_EQ(polled, 8);
	}
}

CASE(polls_in_a_child_raise_no_alarm, "--strict")
{
	struct rig a = END(.cq_depth = 8, .datagram = true);
	int status;

	CHECK_EQ(start_poll(a.cqx), ENOENT);
	if (!fork()) {
		four_laps(&a);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && status == 0);
}

/* A child makes the context's first CQ, so the parent's ibv_poll_cq is not counted. */
CASE(uncounted_polls_raise_no_alarm, "--strict")
{
	struct rig a = { .context = open_device() };
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 8 };
	struct ibv_ah_attr ah_attr = { .is_global = 1, .port_num = 1 };
	static uint8_t memory[64];
	int status;

	if (!fork())
		_exit(!ibv_create_cq(a.context, 1, NULL, NULL, 0));
	CHECK(wait(&status) > 0 && status == 0);
	a.pd = MUST(ibv_alloc_pd(a.context));
	a.mr = MUST(ibv_reg_mr(a.pd, memory, sizeof(memory), 0));
	CHECK_OK(ibv_query_gid(a.context, 1, 0, &ah_attr.grh.dgid));
	a.ah = MUST(ibv_create_ah(a.pd, &ah_attr));
	a.cqx = MUST(ibv_create_cq_ex(a.context, &cq_attr));
	a.cq = ibv_cq_ex_to_cq(a.cqx);
	rig_add_qp(&a, rig_qp_attr(&a, 8), NULL);
	send_to(&a, 200, 0, 1);
	wait_wc(a.cq);
	four_laps(&a);
}

CASE(entries_of_a_destroyed_qp_raise_no_alarm, "--strict")
{
	struct rig a = END(.cq_depth = 8);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&a, 16);
	struct ibv_qp *doomed = make_qp(&attr);

	CHECK_OK(post_send(doomed, 0, sge_at(a.mr, 0, 1), a.ah, 200));
	CHECK_OK(ibv_destroy_qp(doomed));
	CHECK_EQ(start_poll(a.cqx), EINVAL);
	four_laps(&a);
}
