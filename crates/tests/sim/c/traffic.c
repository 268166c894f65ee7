/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Bytes, completions, events and counters on the good path. */
#include <poll.h>
#include <sys/mman.h>

#include "support.h"

CASE(datagrams_land_after_40_bytes_or_are_dropped)
{
	struct rig a = END(.datagram = true), b = END(.datagram = true);

	send_to(&a, b.qp->qp_num, 0, 5);
	EXPECT(&a, OK);
	fill_pattern(a.memory, 100, 1);
	receive(&b, 0, 140);
	send_to(&a, b.qp->qp_num, 0, 100);
	struct ibv_wc wc = EXPECT(&b, OK);

	CHECK_EQ(wc.byte_len, 140);
	CHECK_EQ(wc.src_qp, a.qp->qp_num);
	CHECK(has_pattern(b.memory + 40, 100, 1));
}

CASE(rdma_between_two_devices, "--devices=2")
{
	struct rig a = END(), b = END(.device = 1);

	a.ah = ah_to(&a, &b);
	b.ah = ah_to(&b, &a);
	fill_pattern(a.memory, MEMORY, 1);
	receive(&b, 7, 0);
	rdma(&a, &b, IBV_WR_RDMA_WRITE_WITH_IMM, MEMORY - 1);
	struct ibv_wc wc = EXPECT(&b, OK);

	CHECK(wc.wr_id == 7 && wc.byte_len == MEMORY - 1 && wc.imm_data == 0x1234abcd);
	CHECK(has_pattern(b.memory, MEMORY - 1, 1) && b.memory[MEMORY - 1] == 0);
	EXPECT(&a, OK);
	fill_pattern(b.memory, MEMORY, 2);
	rdma(&a, &b, IBV_WR_RDMA_READ, MEMORY);
	EXPECT(&a, OK);
	CHECK(has_pattern(a.memory, MEMORY, 2));
}

CASE(inline_write_in_a_wide_wqe_arrives_unsolicited)
{
	uint32_t flags = EFADV_QP_FLAGS_INLINE_WRITE | EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
	struct rig a = END(.efa_flags = flags, .inline_size = 80), b = END(.efa_flags = flags);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	uint8_t payload[80];

	fill_pattern(payload, sizeof(payload), 3);
	ibv_wr_start(qp);
	qp->wr_id = 0xfedcba9876543210;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write_imm(qp, b.mr->rkey, (uintptr_t)b.memory, 5);
	ibv_wr_set_inline_data(qp, payload, sizeof(payload));
	ibv_wr_set_ud_addr(qp, a.ah, b.qp->qp_num, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qp));
	CHECK_EQ(EXPECT(&a, OK).wr_id, 0xfedcba9876543210);
	CHECK_EQ(EXPECT(&b, OK).byte_len, 80);
	CHECK(has_pattern(b.memory, 80, 3));
}

/* Returns how many of `total` messages overtook an earlier one. Each must arrive exactly once. */
static int stream(int total)
{
	enum { WINDOW = 50 };
	struct rig a = END(), b = END();
	int overtaken = 0;

	for (int sent = 0; sent < total; sent += WINDOW) {
		uint64_t seen = 0;

		for (int i = 0; i < WINDOW; i++)
			receive(&b, 0, WINDOW);
		for (int i = 0; i < WINDOW; i++)
			send_to(&a, b.qp->qp_num, 0, i);
		for (int i = 0; i < WINDOW; i++) {
			uint32_t length = EXPECT(&b, OK).byte_len;

			overtaken += seen >> length != 0;
			seen |= 1ull << length;
			EXPECT(&a, OK);
		}
		CHECK_EQ(seen, (1ull << WINDOW) - 1);
	}
	return overtaken;
}

CASE(indices_wrap_on_two_sub_cqs, "base=\"efa0\" --strict-cq --reorder=0")
{
	CHECK_EQ(stream(70000), 0);
}

CASE(delivery_is_out_of_order)
{
	CHECK(stream(1000) > 0);
}

/* Prints the order in which 16 messages arrive, for the test of seeds. */
CASE(order, "manual")
{
	struct rig a = END(), b = END();

	for (int i = 0; i < 16; i++)
		receive(&b, 0, 16);
	for (int i = 0; i < 16; i++) {
		send_to(&a, b.qp->qp_num, 0, i);
		usleep(20);
	}
	settle(&a);
	for (int i = 0; i < 16; i++)
		printf("%u ", EXPECT(&b, OK).byte_len);
}

/* However a payload is cut up, each byte must reach its place, and no other. */
CASE(torn_payloads_are_whole_in_the_end, "data_polling_128=false")
{
	struct rig a = END(), b = END();
	uint8_t *start = b.memory;

	for (uint32_t length = 1; length < MEMORY / 2; length = length * 3 / 2 + 1) {
		size_t offset = 1 + length % 131;

		memset(start, 0, offset + length + 1);
		fill_pattern(a.memory, length, length);
		b.memory = start + offset;
		rdma(&a, &b, IBV_WR_RDMA_WRITE, length);
		EXPECT(&a, OK);
		CHECK(has_pattern(b.memory, length, length) && !b.memory[-1] && !b.memory[length]);
	}
}

/* A reader may take the last byte of an aligned block of 128 as the flag of that block. */
CASE(an_aligned_block_lands_whole)
{
	struct rig a = END(), b = END();

	b.memory += 100;
	for (int round = 1; round <= 50; round++) {
		memset(a.memory, round, 28 + 3 * 128);
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 28 + 3 * 128);
		for (int block = 2; block >= 0; block--) {
			volatile uint8_t *bytes = b.memory + 28 + 128 * block;

			while (bytes[127] != round)
				;
			CHECK(all_bytes_are((uint8_t *)bytes, 128, round));
		}
		EXPECT(&a, OK);
	}
}

/* Sends that wait for receives all move in one pass, in batches. One of them is too long. */
CASE(a_run_of_small_messages_lands_in_the_right_buffers, "--reorder=0")
{
	enum { COUNT = 200, SLOT = 256, ODD_ONE = 100 };
	struct rig a = END(.depth = 256, .cq_depth = 512), b = END(.depth = 256, .cq_depth = 512);
	struct ibv_recv_wr receives[COUNT], *bad;
	struct ibv_sge buffers[COUNT];

	for (int i = 0; i < COUNT; i++) {
		fill_pattern(a.memory + i * SLOT, i, i);
		CHECK_OK(post_send(a.qp, i, sge_at(a.mr, i * SLOT, i), a.ah, b.qp->qp_num));
		buffers[i] = sge_at(b.mr, i * SLOT, i == ODD_ONE ? 1 : SLOT);
		receives[i] = (struct ibv_recv_wr){ i, i + 1 < COUNT ? &receives[i + 1] : NULL,
						    &buffers[i], 1 };
	}
	CHECK_OK(ibv_post_recv(b.qp, receives, &bad));
	for (int i = 0; i < COUNT; i++) {
		int length = i == ODD_ONE ? 0 : i;

		CHECK_EQ(EXPECT(&b, i == ODD_ONE ? TOO_LONG : OK).wr_id, i);
		CHECK(has_pattern(b.memory + i * SLOT, length, i));
		CHECK(all_bytes_are(b.memory + i * SLOT + length, SLOT - length, 0));
	}
}

static bool event_waits(const struct rig *end)
{
	struct pollfd channel = { .fd = end->channel->fd, .events = POLLIN };

	settle(end);
	return poll(&channel, 1, 0) == 1;
}

static void take_event(const struct rig *end)
{
	struct ibv_cq *cq;
	void *unused;

	CHECK(event_waits(end));
	CHECK_OK(ibv_get_cq_event(end->channel, &cq, &unused));
	CHECK(cq == end->cq);
	ibv_ack_cq_events(cq, 1);
}

CASE(arming_is_one_shot_and_survives_a_poll)
{
	struct rig a = END(.with_channel = true, .datagram = true);

	CHECK_OK(ibv_req_notify_cq(a.cq, 0));
	CHECK(!event_waits(&a));
	send_to(&a, 200, 0, 1);
	take_event(&a);
	send_to(&a, 200, 0, 1);
	CHECK(!event_waits(&a));
	/* The poll overwrites the doorbell at once. */
	CHECK_OK(ibv_req_notify_cq(a.cq, 0));
	EXPECT(&a, OK);
	take_event(&a);
	/* An event that was never read must not hold up destruction. */
	CHECK_OK(ibv_req_notify_cq(a.cq, 0));
	CHECK_OK(ibv_destroy_qp(a.qp));
	CHECK_OK(ibv_destroy_cq(a.cq));
	CHECK(!event_waits(&a));
}

CASE(counters_count_and_wrap, "max_counter_value=9")
{
	struct rig a = END(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE);
	struct rig b = END(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE);
	uint64_t errors;

	CHECK_OK(ibv_set_comp_cntr(b.counter, 9));
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 8);
	EXPECT(&a, OK);
	rdma(&a, &b, IBV_WR_RDMA_WRITE, MEMORY + 1);
	EXPECT(&a, BAD_LKEY);
	CHECK_OK(ibv_read_err_comp_cntr(a.counter, &errors));
	CHECK(count_of(a.counter) == 1 && errors == 1 && count_of(b.counter) == 0);
	CHECK_EQ(ibv_destroy_comp_cntr(a.counter), EBUSY);
}

CASE(a_memfd_stands_in_for_a_dmabuf)
{
	struct rig a = END(), b = END();
	int file = memfd_create("dmabuf", 0);
	uint8_t arrived[100];

	CHECK_NULL(ibv_reg_dmabuf_mr(b.pd, 0, 100, 0, -1, ACCESS_ALL), EBADF);
	CHECK_OK(ftruncate(file, 1 << 17));
	b.mr = MUST(ibv_reg_dmabuf_mr(b.pd, 1 << 16, 100, 1 << 20, file, ACCESS_ALL));
	b.memory = (uint8_t *)(1 << 20);
	fill_pattern(a.memory, 100, 4);
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 100);
	EXPECT(&a, OK);
	CHECK(pread(file, arrived, 100, 1 << 16) == 100 && has_pattern(arrived, 100, 4));
}

CASE(read_only_memory_cannot_be_registered_for_writing)
{
	void *memory = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK_NULL(ibv_reg_mr(END().pd, memory, 4096, ACCESS_ALL), EFAULT);
}

/* What the tests of --stats and --trace run: 3 sends of 100 bytes, a write of 20000, one error. */
CASE(sample)
{
	struct rig a = END(), b = END();

	for (int i = 0; i < 3; i++) {
		receive(&b, 0, 100);
		send_to(&a, b.qp->qp_num, 0x50 + i, 100);
		EXPECT(&a, OK);
	}
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 20000);
	EXPECT(&a, OK);
	send_to(&a, 200, 0, 1);
	EXPECT(&a, BAD_DEST_QP);
	CHECK_OK(ibv_destroy_qp(a.qp));
}

/* libfabric's direct path does this, and the device can miss the first store. */
CASE(an_arming_that_is_overwritten_at_once_still_fires)
{
	struct rig a = END(.with_channel = true);
	struct pollfd channel = { a.channel->fd, POLLIN, 0 };
	struct efadv_cq_attr cq;
	struct ibv_cq *fired;
	void *unused;

	CHECK_OK(efadv_query_cq(a.cq, &cq, sizeof(cq)));
	for (uint32_t events = 0; events < 6; events++) {
		/* What is left in the doorbell: the count of events, and the consumer index. */
		ring(cq.doorbell, events % 4 << 29 | 2 * events);
		settle(&a);
		CHECK_EQ(poll(&channel, 1, 0), 0);
		for (int i = 0; i < 2; i++)
			rdma(&a, &a, IBV_WR_RDMA_READ, 8);
		settle(&a);
		CHECK_EQ(poll(&channel, 1, 0), 1);
		CHECK_OK(ibv_get_cq_event(a.channel, &fired, &unused));
	}
}

/* The device no longer looks at every doorbell in each pass. */
CASE(many_queues_are_all_served, "max_qp=600")
{
	enum { QPS = 600 };
	struct rig a = END(.cq_depth = 2 * QPS);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&a, 16);
	struct ibv_qp *qps[QPS] = { a.qp };

	for (int i = 1; i < QPS; i++)
		qps[i] = make_qp(&attr);
	for (int i = 0; i < QPS; i++) {
		CHECK_OK(post_recv(qps[i], 0, sge_at(a.mr, 0, 8)));
		CHECK_OK(post_send(qps[i], 0, sge_at(a.mr, 0, 8), a.ah, qps[QPS - 1 - i]->qp_num));
	}
	for (int i = 0; i < 2 * QPS; i++)
		EXPECT(&a, OK);
	/* A QP that is not due for a turn is still flushed before the command returns. */
	usleep(100000);
	receive(&a, 0, 8);
	CHECK_OK(move_qp(a.qp, IBV_QPS_ERR));
	CHECK_POLL(&a, 0);
}
