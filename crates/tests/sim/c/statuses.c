/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Each completion status, from its real cause. Status 2 is in rules.c, and 13 and 15 in cluster.c. */
#include "support.h"

CASE(error_state_flushes_sends_and_receives)
{
	struct rig a = END(), b = END();
	uint64_t seen = 0;

	receive(&a, 1, 64);
	send_to(&a, b.qp->qp_num, 2, 64);
	CHECK_OK(move_qp(a.qp, IBV_QPS_ERR));
	for (int i = 0; i < 2; i++)
		seen |= EXPECT(&a, FLUSHED).wr_id;
	CHECK_EQ(seen, 3);
}

CASE(destroying_the_qp_flushes_its_sends)
{
	struct rig a = END(), b = END();
	struct efadv_cq_attr cq;

	CHECK_OK(efadv_query_cq(a.cq, &cq, sizeof(cq)));
	for (int i = 0; i < 2; i++)
		send_to(&a, b.qp->qp_num, 0, 64);
	CHECK_OK(ibv_destroy_qp(a.qp));
	/* An entry's third byte is its status. */
	for (int i = 0; i < 3; i++)
		CHECK_EQ(cq.buffer[i * cq.entry_size + 2], i < 2 ? FLUSHED : 0);
	/* The provider no longer knows the QP. */
	CHECK_POLL(&a, EINVAL);
}

CASE(destroying_the_ah_flushes_its_requests)
{
	struct rig a = END(), b = END();

	send_to(&a, b.qp->qp_num, 0, 64);
	CHECK_OK(ibv_destroy_ah(a.ah));
	EXPECT(&a, FLUSHED);
}

CASE(rdma_on_a_datagram_qp)
{
	struct rig a = END(.datagram = true);
	uint8_t wqe[64];

	plain_wqe(&a, wqe);
	wqe[2] |= 1;
	post_raw(&a, wqe);
	EXPECT(&a, UNSUPPORTED_OP);
}

CASE(ah_of_another_pd)
{
	struct rig a = END(), b = END();

	a.ah = b.ah;
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, BAD_AH);
}

CASE(lkey_unknown_exceeded_or_read_only)
{
	struct rig a = END(), b = END();

	CHECK_OK(post_send(a.qp, 0, sge_at(b.mr, 0, 8), a.ah, b.qp->qp_num));
	EXPECT(&a, BAD_LKEY);
	CHECK_OK(post_send(a.qp, 0, sge_at(a.mr, MEMORY - 7, 8), a.ah, b.qp->qp_num));
	EXPECT(&a, BAD_LKEY);
	a.mr = MUST(ibv_reg_mr(a.pd, a.memory, 64, 0));
	rdma(&a, &b, IBV_WR_RDMA_READ, 8);
	EXPECT(&a, BAD_LKEY);
}

CASE(message_above_the_mtu_leaves_the_qp_usable)
{
	struct rig a = END(), b = END();

	receive(&b, 0, 16384);
	send_to(&a, b.qp->qp_num, 0, 8929);
	EXPECT(&a, TOO_LONG);
	send_to(&a, b.qp->qp_num, 0, 8928);
	EXPECT(&a, OK);
	CHECK_EQ(EXPECT(&b, OK).byte_len, 8928);
}

CASE(rkey_exceeded_or_lacking_rights)
{
	struct rig a = END(), b = END();

	memset(a.memory, 1, 128);
	b.mr = MUST(ibv_reg_mr(b.pd, b.memory, 64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 65);
	EXPECT(&a, BAD_RKEY);
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, BAD_RKEY);
	CHECK(all_bytes_are(b.memory, 128, 0) && all_bytes_are(a.memory, 128, 1));
}

CASE(peer_resets_during_a_request)
{
	struct rig a = END(), b = END();

	send_to(&a, b.qp->qp_num, 0, 64);
	CHECK_OK(move_qp(b.qp, IBV_QPS_RESET));
	EXPECT(&a, ABORTED);
}

CASE(destination_absent_or_in_error)
{
	struct rig a = END(), b = END();

	send_to(&a, 200, 0, 64);
	EXPECT(&a, BAD_DEST_QP);
	CHECK_OK(move_qp(b.qp, IBV_QPS_ERR));
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, BAD_DEST_QP);
}

CASE(rnr_retries_run_out, "rnr_timer_us=20000")
{
	struct rig a = END(.limit_retries = true, .retries = 3), b = END();
	double start = seconds_now();

	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, RNR);
	CHECK(seconds_now() - start >= 3 * 0.02);
}

CASE(rnr_waits_for_ever_in_order_and_holds_up_nobody, "--reorder=0")
{
	struct rig a = END(), b = END(), c = END();

	send_to(&a, b.qp->qp_num, 1, 1);
	send_to(&a, b.qp->qp_num, 2, 2);
	receive(&c, 0, 64);
	send_to(&a, c.qp->qp_num, 3, 3);
	CHECK_EQ(EXPECT(&a, OK).wr_id, 3);
	usleep(50000);
	for (uint32_t i = 1; i <= 2; i++) {
		receive(&b, 0, 64);
		CHECK_EQ(EXPECT(&b, OK).byte_len, i);
		CHECK_EQ(EXPECT(&a, OK).wr_id, i);
	}
}

CASE(receive_too_short)
{
	struct rig a = END(), b = END();

	memset(a.memory, 1, 64);
	receive(&b, 0, 63);
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, RECV_TOO_SHORT);
	EXPECT(&b, TOO_LONG);
	CHECK(all_bytes_are(b.memory, 64, 0));
}

CASE(receive_with_a_bad_lkey)
{
	struct rig a = END(), b = END();

	CHECK_OK(post_recv(b.qp, 0, sge_at(a.mr, 0, 64)));
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&a, BAD_RESPONSE);
	EXPECT(&b, BAD_LKEY);
}

CASE(rdma_to_a_peer_without_an_ah)
{
	struct rig a = END(), b = END();

	CHECK_OK(ibv_destroy_ah(b.ah));
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, UNKNOWN_PEER);
}

CASE(an_address_that_no_nic_has_gets_no_ah)
{
	struct rig a = END();
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfe, 0x80, 9 } };

	CHECK_NULL(ibv_create_ah(a.pd, &attr), EINVAL);
}

CASE(unsolicited_writes_on_one_side_only)
{
	struct rig a = END(.efa_flags = EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV), b = END();

	rdma(&a, &b, IBV_WR_RDMA_WRITE_WITH_IMM, 64);
	EXPECT(&a, FEATURE_MISMATCH);
}
