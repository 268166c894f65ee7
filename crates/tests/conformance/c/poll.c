// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Decoding completion entries, and the rules of both polling interfaces. */
#include "rig.h"

static enum ibv_wc_status verbs_status(unsigned int device_status)
{
	static const enum ibv_wc_status known[] = {
		IBV_WC_SUCCESS,		  IBV_WC_WR_FLUSH_ERR,	    IBV_WC_LOC_QP_OP_ERR,
		IBV_WC_LOC_QP_OP_ERR,	  IBV_WC_LOC_QP_OP_ERR,	    IBV_WC_LOC_PROT_ERR,
		IBV_WC_LOC_LEN_ERR,	  IBV_WC_REM_ACCESS_ERR,    IBV_WC_REM_ABORT_ERR,
		IBV_WC_REM_INV_RD_REQ_ERR, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_REM_INV_REQ_ERR,
		IBV_WC_BAD_RESP_ERR,	  IBV_WC_RESP_TIMEOUT_ERR,  IBV_WC_REM_OP_ERR,
		IBV_WC_RESP_TIMEOUT_ERR,  IBV_WC_GENERAL_ERR,	    IBV_WC_GENERAL_ERR,
		IBV_WC_REM_INV_REQ_ERR,
	};

	return device_status < ARRAY_SIZE(known) ? known[device_status] : IBV_WC_GENERAL_ERR;
}

VARIANT_CASE(every_status_with_its_raw_vendor_err, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	for (unsigned int round = 0; round < 512; round++) {
		CHECK_OK(round % 2 ? rig_send(&rig, round) : rig_recv(&rig, round));
		struct puppet_cqe cqe = round % 2 ? nic_take_send(&rig) : nic_take_recv(&rig);

		cqe.status = round / 2;
		nic_write(&rig, cqe);
		struct ibv_wc wc = rig_wait(&rig);

		CHECK_EQ(wc.wr_id, round);
		CHECK_EQ(wc.vendor_err, cqe.status);
		CHECK_EQ(wc.status, verbs_status(cqe.status));
	}
}

VARIANT_CASE(send_opcodes_with_read_as_send, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	for (unsigned int op = 0; op < 8; op++) {
		CHECK_OK(rig_send(&rig, UINT64_MAX - op));
		struct puppet_cqe cqe = nic_take_send(&rig);

		cqe.op = op;
		nic_write(&rig, cqe);
		struct ibv_wc wc = rig_expect(&rig, UINT64_MAX - op);

		CHECK_EQ(wc.opcode, op == PUPPET_OP_RDMA_WRITE ? IBV_WC_RDMA_WRITE : IBV_WC_SEND);
		CHECK_EQ(wc.qp_num, rig.qp->qp_num);
		CHECK_EQ(wc.wc_flags, 0);
		if (variant.extended)
			CHECK_EQ(wc.byte_len, 0);
	}
}

static const union ibv_gid source_gid = {
	.raw = { 0xfe, 0x80, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16 },
};

VARIANT_CASE(receive_fields, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	for (unsigned int round = 0; round < 4; round++) {
		bool is_write = round & 1;

		CHECK_OK(rig_recv(&rig, round));
		struct puppet_cqe cqe = nic_take_recv(&rig);

		cqe.op = is_write ? PUPPET_OP_RDMA_WRITE : PUPPET_OP_SEND;
		cqe.has_imm = round & 2;
		cqe.imm = 0xf1e2d3c4;
		cqe.length = 0x9182a3b4;
		cqe.ah = is_write ? 0x8001 : 0xffff;
		cqe.src_qp_num = 0xc0de;
		/* These bytes hold the upper half of the length only for an RDMA write. */
		cqe.sgid = &source_gid;
		nic_write(&rig, cqe);
		struct ibv_wc wc = rig_expect(&rig, round);

		CHECK_EQ(wc.opcode, is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
		CHECK_EQ(wc.byte_len, is_write ? 0x9182a3b4 : 0xa3b4);
		CHECK_EQ(wc.wc_flags, cqe.has_imm ? IBV_WC_WITH_IMM : 0);
		CHECK_EQ(wc.qp_num, rig.qp->qp_num);
		CHECK_EQ(wc.src_qp, 0xc0de);
		CHECK_EQ(wc.slid, cqe.ah);
		CHECK_EQ(wc.sl, 0);
		if (cqe.has_imm)
			CHECK_EQ(be32toh(wc.imm_data), 0xf1e2d3c4);
		if (variant.extended)
			CHECK_EQ(wc.dlid_path_bits, 0);
	}
}

static struct rig start_with_efa_readers(void)
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, RIG_CQ_DEPTH);
	struct efadv_cq_init_attr efa_attr = {
		.wc_flags = EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED,
	};

	rig_replace_cq(&rig, MUST(efadv_create_cq(rig.context, &attr, &efa_attr, sizeof(efa_attr))));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8),
		   &(struct efadv_qp_init_attr){ .flags = EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV });
	return rig;
}

CASE(the_source_gid_is_there_only_for_an_unknown_sender, PASSIVE SHAPES)
{
	const uint16_t senders[] = { 0xffff, 0xfffe, 0 };
	struct rig rig = start_with_efa_readers();

	for (size_t i = 0; i < ARRAY_SIZE(senders); i++) {
		union ibv_gid gid = { 0 };

		CHECK_OK(rig_recv(&rig, i));
		struct puppet_cqe cqe = nic_take_recv(&rig);

		cqe.ah = senders[i];
		cqe.sgid = &source_gid;
		nic_write(&rig, cqe);
		CHECK_OK(start_poll(rig.cqx));
		CHECK_EQ(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(rig.cqx), &gid), i ? -ENOENT : 0);
		CHECK(i ? all_bytes_are(&gid, sizeof(gid), 0) : !memcmp(&gid, &source_gid, sizeof(gid)));
		CHECK(!efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(rig.cqx)));
		ibv_end_poll(rig.cqx);
	}
}

VARIANT_CASE(unsolicited_entries_have_id_0_and_use_no_slot, PASSIVE SHAPES)
{
	struct rig rig = start_with_efa_readers();

	CHECK_OK(rig_recv(&rig, 5));
	struct puppet_cqe posted = nic_take_recv(&rig), unsolicited = posted;

	unsolicited.op = PUPPET_OP_RDMA_WRITE;
	unsolicited.unsolicited = unsolicited.has_imm = true;
	for (int i = 0; i < 2; i++) {
		nic_write(&rig, unsolicited);
		CHECK_EQ(rig_expect(&rig, 0).opcode, IBV_WC_RECV_RDMA_WITH_IMM);
		if (variant.extended)
			CHECK(efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(rig.cqx)));
		/* The id in an unsolicited entry must be ignored. */
		unsolicited.req_id = 0xffff;
	}
	rig_check_recv_room(&rig, 1);
	nic_write(&rig, posted);
	rig_expect(&rig, 5);
}

VARIANT_CASE(readers_work_after_end_poll, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	CHECK_OK(rig_recv(&rig, 9));
	struct puppet_cqe cqe = nic_take_recv(&rig);

	cqe.length = 1234;
	cqe.status = 11;
	nic_write(&rig, cqe);
	CHECK_OK(start_poll(rig.cqx));
	ibv_end_poll(rig.cqx);
	struct ibv_wc wc = read_wc(rig.cqx);

	CHECK(wc.wr_id == 9 && wc.byte_len == 1234 && wc.vendor_err == 11 && wc.opcode == IBV_WC_RECV);
}

VARIANT_CASE(end_poll_after_a_failed_start_is_harmless, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	for (int round = 0; round < 2; round++) {
		CHECK_EQ(start_poll(rig.cqx), ENOENT);
		ibv_end_poll(rig.cqx);
		rig_check_send_room(&rig, 0);
	}
}

VARIANT_CASE(start_poll_refuses_a_comp_mask, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);
	struct ibv_poll_cq_attr attr = { .comp_mask = 1 };

	CHECK_EQ(ibv_start_poll(rig.cqx, &attr), EINVAL);
	rig_completed_send(&rig, 1);
	CHECK_EQ(ibv_start_poll(rig.cqx, &attr), EINVAL);
	rig_expect(&rig, 1);
}

VARIANT_CASE(poll_cq_returns_at_most_what_was_asked, PASSIVE SHAPES)
{
	const int asked[] = { 0, -1, 1, 2, 17, 33, 64 }, returned[] = { 0, 0, 1, 2, 17, 33, 11 };
	struct rig rig = rig_start(32);
	uint64_t next = 0;

	for (uint64_t wr_id = 0; wr_id < 64; wr_id++)
		(wr_id % 2 ? rig_completed_send : rig_completed_recv)(&rig, wr_id);
	for (size_t i = 0; i < ARRAY_SIZE(asked); i++) {
		struct ibv_wc wcs[65] = { 0 };

		CHECK_EQ(ibv_poll_cq(rig.cq, asked[i], wcs), returned[i]);
		for (int j = 0; j < returned[i]; j++)
			CHECK_EQ(wcs[j].wr_id, next++);
		CHECK(all_bytes_are(&wcs[returned[i]], sizeof(wcs[0]), 0));
	}
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

VARIANT_CASE(a_session_may_end_anywhere_and_see_late_entries, PASSIVE SHAPES)
{
	struct rig rig = rig_start(32);
	uint64_t written = 0, next = 0;

	for (int length = 1; length <= 20; length++) {
		while (written < next + 12)
			rig_completed_send(&rig, written++);
		CHECK_OK(start_poll(rig.cqx));
		CHECK_EQ(rig.cqx->wr_id, next++);
		for (int i = 1; i < length; i++) {
			rig_completed_recv(&rig, written++);
			CHECK_OK(ibv_next_poll(rig.cqx));
			CHECK_EQ(rig.cqx->wr_id, next++);
		}
		ibv_end_poll(rig.cqx);
	}
	while (next < written)
		rig_expect(&rig, next++);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

/* With 16-bit ids the C provider crashes here. */
VARIANT_CASE(a_session_may_go_on_after_enoent, PASSIVE ID64_SHAPES)
{
	struct rig rig = rig_start(8);

	rig_completed_send(&rig, 1);
	CHECK_OK(start_poll(rig.cqx));
	CHECK_EQ(ibv_next_poll(rig.cqx), ENOENT);
	rig_completed_send(&rig, 2);
	CHECK_OK(ibv_next_poll(rig.cqx));
	CHECK_EQ(rig.cqx->wr_id, 2);
	ibv_end_poll(rig.cqx);
	CHECK_POLL(&rig, ENOENT);
}

CASE(poll_cq_works_inside_a_session_that_holds_no_lock, PASSIVE ID64_SHAPES)
{
	variant.thread_domain = true;
	struct rig rig = rig_start(8);

	for (uint64_t wr_id = 1; wr_id <= 3; wr_id++)
		rig_completed_send(&rig, wr_id);
	CHECK_OK(start_poll(rig.cqx));
	rig_expect(&rig, 2);
	CHECK_EQ(rig.cqx->wr_id, 1);
	CHECK_OK(ibv_next_poll(rig.cqx));
	CHECK_EQ(rig.cqx->wr_id, 3);
	ibv_end_poll(rig.cqx);
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(a_ring_may_be_full_on_every_lap, PASSIVE SHAPES)
{
	for (int depth = 1; depth <= 16; depth *= 4) {
		struct rig rig = rig_open();
		struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, depth);

		rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
		rig_add_qp(&rig, rig_qp_attr(&rig, 16), NULL);
		for (int lap = 0; lap < 4; lap++) {
			for (int i = 0; i < depth; i++)
				rig_completed_send(&rig, i);
			for (int i = 0; i < depth; i++)
				rig_expect(&rig, i);
			CHECK_POLL(&rig, ENOENT);
			/* Start the next lap in the middle of the ring. */
			rig_completed_recv(&rig, 99);
			rig_expect(&rig, 99);
		}
		rig_close(&rig);
	}
}

VARIANT_CASE(sub_cqs_take_turns, PASSIVE "sub_cqs=3 request_id_64=true,false")
{
	const unsigned int sub_cq_of[] = { 0, 0, 0, 0, 1, 2, 2 }, order[] = { 0, 4, 5, 1, 6, 2, 3 };
	struct rig rig = rig_start(8);

	for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
		CHECK_OK(rig_send(&rig, i));
		CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, sub_cq_of[i]), 1);
	}
	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		rig_expect(&rig, order[i]);
	CHECK_POLL(&rig, ENOENT);
}

VARIANT_CASE(queues_may_complete_on_different_cqs, PASSIVE SHAPES)
{
	struct rig rig = rig_open(), receiving = rig;
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);

	receiving.cq = NULL;
	rig_replace_cq(&receiving, make_cq(rig.context, 16));
	attr.recv_cq = receiving.cq;
	rig_add_qp(&rig, attr, NULL);
	receiving.qp = rig.qp;
	receiving.cap = rig.cap;
	receiving.nic = rig.nic;
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&receiving, 0);

	rig_completed_send(&rig, 1);
	rig_completed_recv(&receiving, 2);
	rig_destroy_qp(&rig);
	CHECK_POLL(&rig, RDMA_CORE_RELEASE >= 59 ? EINVAL : ENOENT);
	CHECK_POLL(&receiving, RDMA_CORE_RELEASE >= 59 ? EINVAL : ENOENT);
	CHECK_OK(ibv_destroy_cq(receiving.cq));
	rig_close(&rig);
}

CASE(a_single_threaded_cq_polls_like_any_other, PASSIVE SHAPES)
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 8);

	attr.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
	attr.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	for (int round = 0; round < 2; round++) {
		variant.extended = round;
		rig_check_send_room(&rig, 0);
		rig_check_recv_room(&rig, 0);
	}
	rig_close(&rig);
}
