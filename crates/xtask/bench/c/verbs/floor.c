/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "floor.h"

#include <errno.h>

enum { NARROW_WORDS = 8, WIDE_WORDS = 16, RECV_WORDS = 2 };

static struct {
	volatile uint64_t ring[ROUND * WIDE_WORDS];
	volatile uint32_t doorbell;
	uint32_t count;
	uint32_t lock;
} queue __attribute__((aligned(4096)));

TEMPLATE void store_fence(void)
{
#if defined(__x86_64__)
	__asm__ volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
	__asm__ volatile("dsb st" ::: "memory");
#else
#error "EFA exists on x86-64 and aarch64 only"
#endif
}

TEMPLATE void lock(bool locked)
{
	while (locked && __atomic_exchange_n(&queue.lock, 1, __ATOMIC_ACQUIRE))
		;
}

TEMPLATE void ring_and_unlock(bool locked)
{
	queue.doorbell = queue.count;
	if (locked)
		__atomic_store_n(&queue.lock, 0, __ATOMIC_RELEASE);
}

TEMPLATE void open_send_ring(bool locked)
{
	lock(locked);
#ifdef __x86_64__
	/* The lock's own instruction is the fence. */
	if (locked)
		return;
#endif
	store_fence();
}

TEMPLATE int close_send_ring(bool locked)
{
	store_fence();
	ring_and_unlock(locked);
	return 0;
}

TEMPLATE void store_slot(uint32_t count, unsigned words, uint64_t value)
{
	volatile uint64_t *slot = &queue.ring[count % ROUND * words];

#pragma GCC unroll 16
	for (unsigned i = 0; i < words; i++)
		slot[i] = value;
}

TEMPLATE int post_send(bool locked, struct ibv_send_wr *wr)
{
	open_send_ring(locked);
	uint32_t count = queue.count;

	for (; wr; wr = wr->next)
		store_slot(count++, NARROW_WORDS, wr->wr_id);
	queue.count = count;
	return close_send_ring(locked);
}

TEMPLATE int post_recv(bool locked, struct ibv_recv_wr *wr)
{
	lock(locked);
	uint32_t count = queue.count;

	for (; wr; wr = wr->next)
		store_slot(count++, RECV_WORDS, wr->wr_id);
	queue.count = count;
	ring_and_unlock(locked);
	return 0;
}

TEMPLATE int poll_cq(bool locked, int entries, struct ibv_wc *wc)
{
	lock(locked);
	for (int i = 0; i < entries; i++)
		wc[i] = (struct ibv_wc){ .wr_id = queue.ring[i] };
	ring_and_unlock(locked);
	return entries;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	cq->wr_id = queue.ring[0];
	cq->status = IBV_WC_SUCCESS;
	return 0;
}

/* A stub ignores most of its arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define LOCKING_STUBS(variant, locked)                                                               \
	static int post_send_##variant(struct ibv_qp *qp, struct ibv_send_wr *wr,                    \
				       struct ibv_send_wr **bad) { return post_send(locked, wr); }   \
	static int post_recv_##variant(struct ibv_qp *qp, struct ibv_recv_wr *wr,                    \
				       struct ibv_recv_wr **bad) { return post_recv(locked, wr); }   \
	static int poll_cq_##variant(struct ibv_cq *cq, int entries,                                 \
				     struct ibv_wc *wc) { return poll_cq(locked, entries, wc); }     \
	static void wr_start_##variant(struct ibv_qp_ex *qp) { open_send_ring(locked); }             \
	static int wr_complete_##variant(struct ibv_qp_ex *qp) { return close_send_ring(locked); }   \
	static int start_poll_##variant(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)         \
	{                                                                                            \
		lock(locked);                                                                        \
		return next_poll(cq);                                                                \
	}                                                                                            \
	static void end_poll_##variant(struct ibv_cq_ex *cq) { ring_and_unlock(locked); }

LOCKING_STUBS(locked, true)
LOCKING_STUBS(unlocked, false)

static void wr_send(struct ibv_qp_ex *qp) { store_slot(queue.count++, NARROW_WORDS, qp->wr_id); }
static void wr_send_wide(struct ibv_qp_ex *qp) { store_slot(queue.count++, WIDE_WORDS, qp->wr_id); }
static void wr_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address) { wr_send(qp); }
static void set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length) {}
static void set_inline(struct ibv_qp_ex *qp, void *data, size_t length) {}
static void set_address(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey) {}
static int poll_cq_empty(struct ibv_cq *cq, int entries, struct ibv_wc *wc) { return 0; }
static int start_poll_empty(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return ENOENT; }
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return IBV_WC_SEND; }
static uint32_t read_field(struct ibv_cq_ex *cq) { return 0; }

struct floor_queues floor_queues(const struct loop *loop, bool thread_domain)
{
#define VARIANT(name) (thread_domain ? name##_unlocked : name##_locked)
	static struct ibv_context context;
	static struct ibv_qp_ex qp;
	static struct ibv_cq_ex cq;
	bool empty = loop->kind == POLLS_NOTHING;

	context.ops.post_send = VARIANT(post_send);
	context.ops.post_recv = VARIANT(post_recv);
	context.ops.poll_cq = empty ? poll_cq_empty : VARIANT(poll_cq);
	qp = (struct ibv_qp_ex){
		.qp_base.context = &context,
		.wr_start = VARIANT(wr_start),
		.wr_complete = VARIANT(wr_complete),
		.wr_send = loop->inline_bytes > 32 ? wr_send_wide : wr_send,
		.wr_rdma_write = wr_write,
		.wr_set_sge = set_sge,
		.wr_set_inline_data = set_inline,
		.wr_set_ud_addr = set_address,
	};
	cq = (struct ibv_cq_ex){
		.context = &context,
		.start_poll = empty ? start_poll_empty : VARIANT(start_poll),
		.next_poll = next_poll,
		.end_poll = VARIANT(end_poll),
		.read_opcode = read_opcode,
		.read_byte_len = read_field,
		.read_wc_flags = read_field,
		.read_src_qp = read_field,
		.read_slid = read_field,
	};
	return (struct floor_queues){ &qp, &cq };
}
