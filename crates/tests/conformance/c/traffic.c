// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Bytes that move through the software device, between two contexts. */
#include "rig.h"

#define RECV_OFFSET (RIG_MR_BYTES / 2)
#define GRH_BYTES 40

VARIANT_CASE(send_gathers_and_scatters, SHAPES)
{
	struct rig a, b;

	rig_pair(&a, &b, 8);
	struct ibv_sge from[] = { sge_at(a.mr, 0, 1000), sge_at(a.mr, 5000, 2000) };
	struct ibv_sge to[] = { sge_at(b.mr, 7, 1500), sge_at(b.mr, 4000, 1600) };
	struct ibv_send_wr send = rig_send_wr(&a, 0x1122334455667788, from, 2);
	struct ibv_recv_wr *bad, recv = { .wr_id = UINT64_MAX, .sg_list = to, .num_sge = 2 };

	fill_pattern(a.memory, 7000, 1);
	send.opcode = IBV_WR_SEND_WITH_IMM;
	send.imm_data = htobe32(0x01020304);
	CHECK_OK(ibv_post_recv(b.qp, &recv, &bad));
	CHECK_OK(rig_post(&a, &send));
	struct ibv_wc wc = rig_expect(&b, UINT64_MAX);

	CHECK_EQ(wc.opcode, IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, 3000);
	CHECK_EQ(wc.wc_flags, IBV_WC_WITH_IMM);
	CHECK_EQ(be32toh(wc.imm_data), 0x01020304);
	CHECK_EQ(wc.src_qp, a.qp->qp_num);
	CHECK_EQ(wc.slid, ah_number(b.ah));
	CHECK(has_pattern(b.memory + 7, 1000, 1));
	CHECK(!memcmp(b.memory + 1007, a.memory + 5000, 500));
	CHECK(!memcmp(b.memory + 4000, a.memory + 5500, 1500));
	CHECK(all_bytes_are(b.memory + 5500, 100, 0));
	CHECK_EQ(rig_expect(&a, 0x1122334455667788).opcode, IBV_WC_SEND);
	rig_close(&a);
	rig_close(&b);
}

VARIANT_CASE(send_inline, "shape=id64,id16")
{
	struct rig a, b;
	uint8_t unregistered[80];

	rig_pair(&a, &b, 8);
	struct ibv_sge sge = { (uintptr_t)unregistered, a.cap.max_inline_data, 0 };
	struct ibv_send_wr wr = rig_send_wr(&a, 1, &sge, 1);

	fill_pattern(unregistered, sizeof(unregistered), 2);
	wr.send_flags |= IBV_SEND_INLINE;
	CHECK_OK(rig_recv(&b, 2));
	CHECK_OK(rig_post(&a, &wr));
	CHECK_EQ(rig_expect(&b, 2).byte_len, sge.length);
	CHECK(has_pattern(b.memory + RECV_OFFSET, sge.length, 2));
	rig_expect(&a, 1);
}

VARIANT_CASE(ud_counts_the_grh_but_does_not_flag_it, "shape=id64,id16-split")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);

	attr.qp_type = IBV_QPT_UD;
	attr.send_ops_flags = OPS_SEND;
	rig_add_qp(&rig, attr, NULL);
	fill_pattern(rig.memory, 8, 3);
	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 1));
	struct ibv_wc first = rig_expect(&rig, 1), second = rig_expect(&rig, 1);
	struct ibv_wc wc = first.opcode == IBV_WC_RECV ? first : second;

	CHECK_EQ(wc.opcode, IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, GRH_BYTES + 8);
	CHECK_EQ(wc.wc_flags, 0);
	CHECK(has_pattern(rig.memory + RECV_OFFSET + GRH_BYTES, 8, 3));
	rig_close(&rig);
}

VARIANT_CASE(rdma_read_completes_as_a_send, "shape=id64,id16-split")
{
	struct rig a, b;

	rig_pair(&a, &b, 8);
	fill_pattern(b.memory + 11, 100000, 4);
	ibv_wr_start(a.qpx);
	ibv_wr_rdma_read(rig_wr(&a, 1), b.mr->rkey, (uintptr_t)b.memory + 11);
	rig_wr_address(&a);
	rig_wr_sge(&a, 5, 100000);
	CHECK_OK(ibv_wr_complete(a.qpx));
	CHECK_EQ(rig_expect(&a, 1).opcode, IBV_WC_SEND);
	CHECK(has_pattern(a.memory + 5, 100000, 4));
	CHECK_POLL(&b, ENOENT);
}

static void write_with_imm(struct rig *from, struct rig *to, uint64_t wr_id, uint32_t length)
{
	fill_pattern(from->memory, length, wr_id);
	ibv_wr_start(from->qpx);
	ibv_wr_rdma_write_imm(rig_wr(from, wr_id), to->mr->rkey, (uintptr_t)to->memory, htobe32(77));
	rig_wr_address(from);
	rig_wr_sge(from, 0, length);
	CHECK_OK(ibv_wr_complete(from->qpx));
}

static void expect_write(struct rig *to, uint64_t wr_id, uint32_t length, unsigned int seed)
{
	struct ibv_wc wc = rig_expect(to, wr_id);

	CHECK_EQ(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	CHECK_EQ(wc.byte_len, length);
	CHECK_EQ(be32toh(wc.imm_data), 77);
	CHECK(has_pattern(to->memory, length, seed));
}

VARIANT_CASE(rdma_write_with_immediate, "shape=id64,id16-split")
{
	struct rig a, b;

	rig_pair(&a, &b, 8);
	CHECK_OK(rig_recv(&b, 2));
	write_with_imm(&a, &b, 1, 100000);
	expect_write(&b, 2, 100000, 1);
	CHECK_EQ(rig_expect(&a, 1).opcode, IBV_WC_RDMA_WRITE);
}

CASE(rdma_write_inline, "shape=id64,id16")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);
	uint8_t unregistered[80];

	attr.cap.max_inline_data = 80;
	rig_add_qp(&rig, attr, &(struct efadv_qp_init_attr){ .flags = EFADV_QP_FLAGS_INLINE_WRITE,
							     .wr_flags = EFADV_WR_EX_WITH_PROCESSING_HINTS });
	fill_pattern(unregistered, 80, 5);
	ibv_wr_start(rig.qpx);
	ibv_wr_rdma_write(rig_wr(&rig, 1), rig.mr->rkey, (uintptr_t)rig.memory);
	ibv_wr_set_inline_data(rig.qpx, unregistered, 80);
	rig_wr_address(&rig);
	efadv_wr_set_processing_hints(efadv_qp_from_ibv_qp_ex(rig.qpx),
				      EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE);
	CHECK_OK(ibv_wr_complete(rig.qpx));
	CHECK_EQ(rig_expect(&rig, 1).opcode, IBV_WC_RDMA_WRITE);
	CHECK(has_pattern(rig.memory, 80, 5));
}

CASE(unsolicited_writes_arrive_on_a_plain_cq, SHAPES)
{
	struct efadv_qp_init_attr efa_attr = { .flags = EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV };
	struct rig a = rig_open(), b = rig_open(), unaware = rig_start(8);

	b.cq = MUST(ibv_create_cq(b.context, 8, NULL, NULL, 0));
	rig_add_qp(&a, rig_qp_attr(&a, 8), &efa_attr);
	rig_add_qp(&b, rig_qp_attr(&b, 8), &efa_attr);
	a.peer = unaware.peer = b.qp->qp_num;
	write_with_imm(&a, &b, 1, 64);
	expect_write(&b, 0, 64, 1);
	rig_expect(&a, 1);

	write_with_imm(&unaware, &b, 2, 64);
	CHECK_EQ(rig_wait(&unaware).vendor_err, 18);
}

CASE(an_unknown_sender_is_named_by_its_gid)
{
	struct rig a = rig_start(8), b = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&b, 8);
	struct efadv_cq_init_attr efa_attr = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	union ibv_gid gid, expected;

	rig_replace_cq(&b, MUST(efadv_create_cq(b.context, &attr, &efa_attr, sizeof(efa_attr))));
	rig_add_qp(&b, rig_qp_attr(&b, 8), NULL);
	CHECK_OK(ibv_destroy_ah(b.ah));
	a.peer = b.qp->qp_num;
	variant.extended = true;
	CHECK_OK(rig_recv(&b, 1));
	CHECK_OK(rig_send(&a, 2));
	CHECK_EQ(rig_expect(&b, 1).slid, 0xffff);
	CHECK_OK(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(b.cqx), &gid));
	CHECK_OK(ibv_query_gid(a.context, 1, 0, &expected));
	CHECK(!memcmp(&gid, &expected, sizeof(gid)));
}

static void expect_failure(struct rig *rig, uint64_t wr_id, enum ibv_wc_status status,
			   uint32_t vendor_err)
{
	struct ibv_wc wc = rig_wait(rig);

	CHECK_EQ(wc.wr_id, wr_id);
	CHECK_EQ(wc.vendor_err, vendor_err);
	CHECK_EQ(wc.status, status);
}

CASE(the_devices_errors_reach_the_sender, "shape=id64,id16-split")
{
	struct rig a = rig_open(), b = rig_start(8);
	struct ibv_qp_attr no_retries = { .qp_state = IBV_QPS_RTS, .rnr_retry = 0 };

	rig_create_qp(&a, rig_qp_attr(&a, 8), NULL);
	CHECK_OK(move_qp(a.qp, IBV_QPS_INIT));
	CHECK_OK(move_qp(a.qp, IBV_QPS_RTR));
	CHECK_OK(ibv_modify_qp(a.qp, &no_retries, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY));
	a.peer = b.qp->qp_num;
	CHECK_OK(rig_send(&a, 1));
	expect_failure(&a, 1, IBV_WC_RNR_RETRY_EXC_ERR, 10);

	ibv_wr_start(a.qpx);
	ibv_wr_rdma_write(rig_wr(&a, 2), b.mr->rkey, (uintptr_t)b.memory + RIG_MR_BYTES - 7);
	rig_wr_address(&a);
	rig_wr_sge(&a, 0, 8);
	CHECK_OK(ibv_wr_complete(a.qpx));
	expect_failure(&a, 2, IBV_WC_REM_ACCESS_ERR, 7);

	rig_destroy_qp(&b);
	CHECK_OK(rig_send(&a, 3));
	expect_failure(&a, 3, IBV_WC_REM_INV_RD_REQ_ERR, 9);
}

CASE(a_move_to_error_flushes_receives, "shape=id64,id16-split")
{
	struct rig rig = rig_start(8);

	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_recv(&rig, 2));
	CHECK_OK(move_qp(rig.qp, IBV_QPS_ERR));
	expect_failure(&rig, 1, IBV_WC_WR_FLUSH_ERR, 1);
	expect_failure(&rig, 2, IBV_WC_WR_FLUSH_ERR, 1);
	rig_close(&rig);
}

VARIANT_CASE(full_queues_deliver_each_message_once, SHAPES)
{
	enum { DEPTH = 32, LAPS = 3 };
	struct rig a, b;

	rig_pair(&a, &b, DEPTH);
	for (uint64_t lap = 0; lap < LAPS; lap++) {
		uint64_t *sent = (uint64_t *)a.memory, *received = (uint64_t *)b.memory;
		uint64_t sends_seen = 0, slots_seen = 0, messages_seen = 0;
		struct ibv_send_wr wrs[DEPTH];
		struct ibv_sge sges[DEPTH];

		for (uint64_t i = 0; i < DEPTH; i++) {
			sent[i] = lap * DEPTH + i;
			sges[i] = sge_at(a.mr, 8 * i, 8);
			wrs[i] = rig_send_wr(&a, i, &sges[i], 1);
			wrs[i].next = i + 1 < DEPTH ? &wrs[i + 1] : NULL;
			CHECK_OK(post_recv(b.qp, i, sge_at(b.mr, 8 * i, 8)));
		}
		CHECK_OK(rig_post(&a, wrs));
		for (int i = 0; i < DEPTH; i++) {
			struct ibv_wc send = rig_wait(&a), recv = rig_wait(&b);

			CHECK(!send.status && !recv.status && send.wr_id < DEPTH && recv.wr_id < DEPTH);
			CHECK_EQ(received[recv.wr_id] / DEPTH, lap);
			sends_seen |= 1ull << send.wr_id;
			slots_seen |= 1ull << recv.wr_id;
			messages_seen |= 1ull << received[recv.wr_id] % DEPTH;
		}
		CHECK_EQ(sends_seen & slots_seen & messages_seen, (1ull << DEPTH) - 1);
	}
	rig_close(&a);
	rig_close(&b);
}
