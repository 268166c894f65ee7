/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "floor.h"

#include <errno.h>

enum { NARROW_WORDS = 8, WIDE_WORDS = 16, RECV_WORDS = 2 };

static struct {
	volatile uint64_t ring[ROUND * WIDE_WORDS];
	volatile uint32_t doorbell;
	uint32_t count;
	uint32_t lock;
	enum ibv_wc_opcode opcode;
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

TEMPLATE int write_sends(bool locked, struct ibv_send_wr *wr)
{
	open_send_ring(locked);
	uint32_t count = queue.count;

	for (; wr; wr = wr->next)
		store_slot(count++, NARROW_WORDS, wr->wr_id);
	queue.count = count;
	return close_send_ring(locked);
}

TEMPLATE int write_recvs(bool locked, struct ibv_recv_wr *wr)
{
	lock(locked);
	uint32_t count = queue.count;

	for (; wr; wr = wr->next)
		store_slot(count++, RECV_WORDS, wr->wr_id);
	queue.count = count;
	ring_and_unlock(locked);
	return 0;
}

TEMPLATE int fill_wcs(bool locked, int entries, struct ibv_wc *wc)
{
	lock(locked);
	for (int i = 0; i < entries; i++)
		wc[i] = (struct ibv_wc){ .wr_id = queue.ring[i] };
	ring_and_unlock(locked);
	return entries;
}

static int take_entry(struct ibv_cq_ex *cq)
{
	cq->wr_id = queue.ring[0];
	cq->status = IBV_WC_SUCCESS;
	return 0;
}

/* A stub ignores most of its arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define LOCKING_STUBS(variant, locked)                                                               \
	static int post_send_##variant(struct ibv_qp *qp, struct ibv_send_wr *wr,                    \
				       struct ibv_send_wr **bad) { return write_sends(locked, wr); } \
	static int post_recv_##variant(struct ibv_qp *qp, struct ibv_recv_wr *wr,                    \
				       struct ibv_recv_wr **bad) { return write_recvs(locked, wr); } \
	static int poll_cq_##variant(struct ibv_cq *cq, int entries,                                 \
				     struct ibv_wc *wc) { return fill_wcs(locked, entries, wc); }    \
	static int poll_cq_lone_##variant(struct ibv_cq *cq, int entries,                            \
					  struct ibv_wc *wc) { return fill_wcs(locked, 1, wc); }     \
	static void wr_start_##variant(struct ibv_qp_ex *qp) { open_send_ring(locked); }             \
	static int wr_complete_##variant(struct ibv_qp_ex *qp) { return close_send_ring(locked); }   \
	static int start_poll_##variant(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)         \
	{                                                                                            \
		lock(locked);                                                                        \
		return take_entry(cq);                                                               \
	}                                                                                            \
	static void end_poll_##variant(struct ibv_cq_ex *cq) { ring_and_unlock(locked); }

LOCKING_STUBS(locked, true)
LOCKING_STUBS(unlocked, false)

static void wr_send(struct ibv_qp_ex *qp) { store_slot(queue.count++, NARROW_WORDS, qp->wr_id); }
static void wr_send_wide(struct ibv_qp_ex *qp) { store_slot(queue.count++, WIDE_WORDS, qp->wr_id); }
static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm) { wr_send(qp); }
static void wr_rdma(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address) { wr_send(qp); }
static void wr_rdma_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 imm) { wr_send(qp); }
static void set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length) {}
static void set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list) {}
static void set_inline(struct ibv_qp_ex *qp, void *data, size_t length) {}
static void set_inline_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list) {}
static void set_address(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey) {}
static int poll_cq_empty(struct ibv_cq *cq, int entries, struct ibv_wc *wc) { return 0; }
static int start_poll_empty(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return ENOENT; }
static int next_poll_empty(struct ibv_cq_ex *cq) { return ENOENT; }
static uint32_t read_zero(struct ibv_cq_ex *cq) { return 0; }
static uint32_t read_with_imm(struct ibv_cq_ex *cq) { return IBV_WC_WITH_IMM; }
static bool is_unsolicited(struct efadv_cq *cq) { return false; }

static struct efadv_cq *floor_efadv_cq(struct ibv_cq_ex *cq)
{
	static struct efadv_cq efa_cq = { .wc_is_unsolicited = is_unsolicited };

	return &efa_cq;
}

/* The loops choose what to read by the opcode and the flags, so these must fit the traffic. */
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return queue.opcode; }
static enum ibv_wc_opcode read_opcode_in_turn(struct ibv_cq_ex *cq) { return queue.opcode ^= IBV_WC_RECV; }

struct floor set_up_floor(const struct loop *loop, bool thread_domain)
{
#define VARIANT(name) (thread_domain ? name##_unlocked : name##_locked)
	static struct ibv_context context;
	static struct ibv_qp_ex qp;
	static struct ibv_cq_ex cq;
	bool empty = loop->kind == POLLS_NOTHING, lone = loop->kind == POLLS_ALONE;

	efadv_cq_of = floor_efadv_cq;
	queue.opcode = completion_opcode(loop->traffic, 1);
	context.ops.post_send = VARIANT(post_send);
	context.ops.post_recv = VARIANT(post_recv);
	context.ops.poll_cq = empty ? poll_cq_empty : lone ? VARIANT(poll_cq_lone) : VARIANT(poll_cq);
	qp = (struct ibv_qp_ex){
		.qp_base.context = &context,
		.wr_start = VARIANT(wr_start),
		.wr_complete = VARIANT(wr_complete),
		.wr_send = loop->max_inline_data > 32 ? wr_send_wide : wr_send,
		.wr_send_imm = wr_send_imm,
		.wr_rdma_read = wr_rdma,
		.wr_rdma_write = wr_rdma,
		.wr_rdma_write_imm = wr_rdma_imm,
		.wr_set_sge = set_sge,
		.wr_set_sge_list = set_sge_list,
		.wr_set_inline_data = set_inline,
		.wr_set_inline_data_list = set_inline_list,
		.wr_set_ud_addr = set_address,
	};
	cq = (struct ibv_cq_ex){
		.context = &context,
		.start_poll = empty ? start_poll_empty : VARIANT(start_poll),
		.next_poll = lone ? next_poll_empty : take_entry,
		.end_poll = VARIANT(end_poll),
		.read_opcode = loop->traffic == MIXED ? read_opcode_in_turn : read_opcode,
		.read_wc_flags = loop->traffic == UNSOLICITED ? read_with_imm : read_zero,
		.read_byte_len = read_zero,
		.read_imm_data = read_zero,
		.read_qp_num = read_zero,
		.read_src_qp = read_zero,
		.read_slid = read_zero,
	};
	return (struct floor){ &qp, &cq };
}
