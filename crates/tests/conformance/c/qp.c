// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Creating, modifying, querying and destroying queue pairs. */
#include "spy.h"

static struct ibv_qp *try_efa_qp(struct ibv_qp_init_attr_ex attr, struct efadv_qp_init_attr efa_attr)
{
	return efadv_create_qp_ex(attr.pd->context, &attr, &efa_attr, sizeof(efa_attr));
}

#define EFA_ATTR(...) ((struct efadv_qp_init_attr){ __VA_ARGS__ })

/* Tries a QP with the given caps. Returns the error, or 0 and the caps that were written back. */
static int try_caps(struct rig *rig, struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(rig, 0);

	attr.cap = *cap;
	errno = 0;
	struct ibv_qp *qp = try_qp(&attr);

	*cap = attr.cap;
	if (!qp) {
		CHECK(errno);
		return errno;
	}
	CHECK_OK(ibv_destroy_qp(qp));
	return 0;
}

/* The caps are, in order: send depth, receive depth, send SGEs, receive SGEs and inline bytes. */
#define TRY_CAPS(rig, ...) try_caps(rig, &(struct ibv_qp_cap){ __VA_ARGS__ })

CASE(each_way_to_create_one)
{
	struct rig rig = rig_open();
	const struct ibv_qp_init_attr plain = {
		.qp_context = &rig, .send_cq = rig.cq, .recv_cq = rig.cq, .cap = { 5, 9, 1, 1, 0 },
	};
	struct ibv_qp_init_attr ud = plain, srd = plain;
	struct ibv_qp_init_attr_ex ud_ex = qp_attr(rig.pd, rig.cq, 5, OPS_SEND), srd_ex = ud_ex;

	ud.qp_type = ud_ex.qp_type = IBV_QPT_UD;
	srd.qp_type = IBV_QPT_DRIVER;
	ud_ex.qp_context = srd_ex.qp_context = &rig;
	struct ibv_qp *qps[] = {
		MUST(ibv_create_qp(rig.pd, &ud)),
		MUST(efadv_create_driver_qp(rig.pd, &srd, EFADV_QP_DRIVER_TYPE_SRD)),
		MUST(try_qp(&ud_ex)),
		MUST(try_qp(&srd_ex)),
	};

	CHECK(ud.cap.max_send_wr == 8 && ud.cap.max_recv_wr == 16);
	CHECK(srd.cap.max_send_wr == 8 && srd.cap.max_recv_wr == 16);
	CHECK(ud_ex.cap.max_send_wr == 8 && srd_ex.cap.max_send_wr == 8);
	for (size_t i = 0; i < ARRAY_SIZE(qps); i++) {
		struct ibv_qp *qp = qps[i];

		CHECK(qp->context == rig.context && qp->pd == rig.pd && qp->qp_context == &rig);
		CHECK(qp->send_cq == rig.cq && qp->recv_cq == rig.cq && !qp->srq);
		CHECK_EQ(qp->qp_type, i % 2 ? IBV_QPT_DRIVER : IBV_QPT_UD);
		CHECK_EQ(qp->state, IBV_QPS_RESET);
		CHECK_EQ(ibv_qp_to_qp_ex(qp) != NULL, i >= 2);
		ready_qp(qp);
		CHECK_OK(post_recv(qp, i, sge_at(rig.mr, 64, 64)));
		CHECK_OK(post_send(qp, i, sge_at(rig.mr, 0, 8), rig.ah, qp->qp_num));
		CHECK_EQ(rig_expect(&rig, i).qp_num, qp->qp_num);
		CHECK_EQ(rig_expect(&rig, i).qp_num, qp->qp_num);
		CHECK_OK(ibv_destroy_qp(qp));
	}
	rig_close(&rig);
}

CASE(other_types_are_refused)
{
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_RAW_PACKET, IBV_QPT_DRIVER };
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = qp_attr(rig.pd, rig.cq, 8, OPS_SEND);
	struct ibv_qp_init_attr *plain = (struct ibv_qp_init_attr *)&attr;

	for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
		attr.qp_type = types[i];
		CHECK_NULL(ibv_create_qp(rig.pd, plain), EOPNOTSUPP);
		CHECK_NULL(ibv_create_qp_ex(rig.context, &attr), EOPNOTSUPP);
	}
	CHECK_NULL(efadv_create_driver_qp(rig.pd, plain, 1), EOPNOTSUPP);
	CHECK_NULL(try_efa_qp(attr, EFA_ATTR(.driver_qp_type = 1)), EOPNOTSUPP);
	attr.qp_type = IBV_QPT_UD;
	CHECK_NULL(efadv_create_driver_qp(rig.pd, plain, EFADV_QP_DRIVER_TYPE_SRD), EINVAL);
	CHECK_NULL(try_efa_qp(attr, EFA_ATTR(0)), EINVAL);
	rig_close(&rig);
}

CASE(bad_attributes)
{
	struct rig rig = rig_open();
	const struct ibv_qp_init_attr_ex good = rig_qp_attr(&rig, 8);
	struct ibv_qp_init_attr_ex bad[] = { good, good, good, good };

	bad[0].send_cq = NULL;
	bad[1].recv_cq = NULL;
	bad[2].srq = &(struct ibv_srq){ 0 };
	bad[3].comp_mask &= ~IBV_QP_INIT_ATTR_PD;
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		CHECK_NULL(try_qp(&bad[i]), EINVAL);
	CHECK_NULL(try_efa_qp(good, EFA_ATTR(.comp_mask = 1)), EINVAL);
	CHECK_NULL(try_efa_qp(good, EFA_ATTR(.reserved = 1)), EINVAL);
	rig_close(&rig);
}

CASE(unknown_masks_and_flags_are_not_supported)
{
	struct rig rig = rig_open();
	const struct ibv_qp_init_attr_ex good = rig_qp_attr(&rig, 8);

	for (uint64_t bit = 1; bit; bit <<= 1) {
		struct ibv_qp_init_attr_ex mask = good, srd = good, ud = good;

		mask.comp_mask |= bit;
		if (mask.comp_mask != good.comp_mask)
			CHECK_NULL(try_qp(&mask), EOPNOTSUPP);
		srd.send_ops_flags = ud.send_ops_flags = bit;
		ud.qp_type = IBV_QPT_UD;
		if (!(bit & OPS_ALL))
			CHECK_NULL(try_qp(&srd), EOPNOTSUPP);
		if (!(bit & OPS_SEND))
			CHECK_NULL(try_qp(&ud), EOPNOTSUPP);
		if (bit != EFADV_WR_EX_WITH_PROCESSING_HINTS)
			CHECK_NULL(try_efa_qp(good, EFA_ATTR(.wr_flags = bit)), EOPNOTSUPP);
		if (bit > EFADV_QP_FLAGS_INLINE_WRITE && bit <= UINT16_MAX)
			CHECK_NULL(try_efa_qp(good, EFA_ATTR(.flags = bit)), EOPNOTSUPP);
	}
	rig_close(&rig);
}

CASE(fields_without_their_mask_bit_are_ignored)
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = qp_attr(rig.pd, rig.cq, 8, UINT64_MAX);

	attr.comp_mask = IBV_QP_INIT_ATTR_PD;
	CHECK(!ibv_qp_to_qp_ex(MUST(try_qp(&attr))));
}

static void check_needs(const char *capability, struct rig *rig, uint64_t ops, uint16_t flags)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(rig->pd, rig->cq, 8, ops);

	if (setting(capability))
		MUST(try_efa_qp(attr, EFA_ATTR(.flags = flags)));
	else
		CHECK_NULL(try_efa_qp(attr, EFA_ATTR(.flags = flags)), EOPNOTSUPP);
}

CASE(features_need_their_capability,
     "rdma_read=true,false rdma_write=true,false unsolicited_write_recv=true,false")
{
	struct rig rig = rig_open();

	check_needs("rdma_read", &rig, IBV_QP_EX_WITH_RDMA_READ, 0);
	check_needs("rdma_write", &rig, IBV_QP_EX_WITH_RDMA_WRITE, 0);
	check_needs("rdma_write", &rig, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, 0);
	check_needs("rdma_write", &rig, 0, EFADV_QP_FLAGS_INLINE_WRITE);
	check_needs("unsolicited_write_recv", &rig, 0, EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV);
}

CASE(limits_are_exact, "max_llq_size=65536 max_rq_depth=1024")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 512);

	CHECK_OK(TRY_CAPS(&rig, 1024, 1024, 2, 1, 32));
	CHECK_EQ(TRY_CAPS(&rig, 1025, 1, 1, 1, 32), EINVAL);
	CHECK_OK(TRY_CAPS(&rig, 512, 512, 1, 2, 80));
	CHECK_EQ(TRY_CAPS(&rig, 513, 1, 1, 1, 33), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 1025, 1, 1, 0), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 513, 1, 2, 0), EINVAL);
	CHECK_OK(TRY_CAPS(&rig, 1, 341, 1, 3, 0));
	CHECK_EQ(TRY_CAPS(&rig, 1, 342, 1, 3, 0), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 1, 3, 1, 0), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 1, 1, 4, 0), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 1, 1, 1, 81), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, UINT32_MAX, 1, 1, 1, 0), EINVAL);
	CHECK_EQ(TRY_CAPS(&rig, 1, 1u << 31, 1, 2, 0), EINVAL);

	MUST(try_efa_qp(attr, EFA_ATTR(.flags = EFADV_QP_FLAGS_INLINE_WRITE)));
	attr.cap.max_send_wr = 513;
	CHECK_NULL(try_efa_qp(attr, EFA_ATTR(.flags = EFADV_QP_FLAGS_INLINE_WRITE)), EINVAL);
}

CASE(wide_wqes_need_the_device, "inline_size_ex=0")
{
	struct rig rig = rig_open();

	CHECK_OK(TRY_CAPS(&rig, 1, 1, 1, 1, 32));
	CHECK_EQ(TRY_CAPS(&rig, 1, 1, 1, 1, 33), EINVAL);
}

CASE(rounded_depths_are_written_back, "min_sq_wr=0,12")
{
	const uint32_t least = setting("min_sq_wr") ? 16 : 1;
	const struct {
		struct ibv_qp_cap asked;
		uint32_t send_depth, recv_depth;
	} rows[] = {
		{ { 1, 1, 1, 1, 0 }, least, 1 }, { { 16, 16, 2, 2, 7 }, 16, 16 },
		{ { 17, 17, 0, 2, 40 }, 32, 32 }, { { 31, 5, 1, 3, 0 }, 32, 5 },
		{ { 33, 6, 1, 3, 0 }, 64, 10 },	 { { 1, 1, 1, 3, 0 }, least, 1 },
	};
	struct rig rig = rig_open();

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		struct ibv_qp_cap cap = rows[i].asked;

		CHECK_OK(try_caps(&rig, &cap));
		CHECK_EQ(cap.max_send_wr, rows[i].send_depth);
		CHECK_EQ(cap.max_recv_wr, rows[i].recv_depth);
		CHECK_EQ(cap.max_send_sge, rows[i].asked.max_send_sge);
		CHECK_EQ(cap.max_recv_sge, rows[i].asked.max_recv_sge);
		CHECK_EQ(cap.max_inline_data, rows[i].asked.max_inline_data);
	}
}

CASE(the_largest_queues_fill_exactly, PASSIVE SHAPES)
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 0);

	attr.cap = (struct ibv_qp_cap){ setting("max_sq_depth"), setting("max_rq_depth"), 1, 1, 0 };
	rig_add_qp(&rig, attr, NULL);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
	rig_close(&rig);
}

CASE(every_qp_of_the_device_can_be_used, PASSIVE "max_qp=12")
{
	struct rig rig = rig_open();

	for (uint64_t i = 0; i < 12; i++) {
		rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
		rig_completed_send(&rig, i);
	}
	CHECK_EQ(TRY_CAPS(&rig, 1, 1, 1, 1, 0), ENOMEM);
	for (uint64_t i = 0; i < 12; i++)
		rig_expect(&rig, i);
}

CASE(builders_that_were_not_requested_are_null)
{
	struct rig rig = rig_open();

	for (uint64_t ops = 0; ops <= OPS_ALL; ops = ops ? ops << 1 : 1) {
		rig_create_qp(&rig, qp_attr(rig.pd, rig.cq, 8, ops), &EFA_ATTR(.wr_flags = !ops));
		struct ibv_qp_ex *qp = MUST(rig.qpx);
		struct efadv_qp *efa_qp = efadv_qp_from_ibv_qp_ex(qp);

		CHECK_EQ(!!qp->wr_send, ops == IBV_QP_EX_WITH_SEND);
		CHECK_EQ(!!qp->wr_send_imm, ops == IBV_QP_EX_WITH_SEND_WITH_IMM);
		CHECK_EQ(!!qp->wr_rdma_read, ops == IBV_QP_EX_WITH_RDMA_READ);
		CHECK_EQ(!!qp->wr_rdma_write, ops == IBV_QP_EX_WITH_RDMA_WRITE);
		CHECK_EQ(!!qp->wr_rdma_write_imm, ops == IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
		CHECK_EQ(!!efa_qp->wr_set_processing_hints, !ops);
		CHECK(qp->wr_start && qp->wr_complete && qp->wr_abort && qp->wr_set_ud_addr);
		CHECK(qp->wr_set_sge && qp->wr_set_sge_list);
		CHECK(qp->wr_set_inline_data && qp->wr_set_inline_data_list);
		CHECK(!qp->wr_atomic_cmp_swp && !qp->wr_bind_mw && !qp->wr_send_inv && !qp->wr_send_tso);
		CHECK(!qp->comp_mask && !qp->wr_id && !qp->wr_flags && !efa_qp->comp_mask);
	}
}

CASE(modify_and_query)
{
	const enum ibv_qp_state path[] = { IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS,  IBV_QPS_SQD,
					   IBV_QPS_RTS,	 IBV_QPS_ERR, IBV_QPS_RESET };
	struct rig rig = rig_open();
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	rig_create_qp(&rig, rig_qp_attr(&rig, 5), NULL);
	for (size_t i = 0; i < ARRAY_SIZE(path); i++) {
		CHECK_OK(move_qp(rig.qp, path[i]));
		CHECK_EQ(rig.qp->state, path[i]);
		CHECK_OK(ibv_query_qp(rig.qp, &attr, IBV_QP_STATE, &init));
		CHECK_EQ(attr.qp_state, path[i]);
	}
	ready_qp(rig.qp);
	CHECK_OK(ibv_query_qp(rig.qp, &attr, IBV_QP_QKEY | IBV_QP_CAP, &init));
	CHECK_EQ(attr.qkey, TEST_QKEY);
	CHECK(!memcmp(&attr.cap, &rig.cap, sizeof(rig.cap)));
	CHECK(init.send_cq == rig.cq && init.recv_cq == rig.cq);
	CHECK_EQ(init.qp_type, IBV_QPT_DRIVER);
	CHECK_EQ(ibv_query_qp(rig.qp, &attr, IBV_QP_TIMEOUT, &init), EOPNOTSUPP);
}

CASE(only_a_move_to_reset_empties_the_queues, PASSIVE ID16_SHAPES)
{
	struct rig rig = rig_start(8);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET, .qkey = 5 };

	CHECK_OK(rig_send(&rig, 1));
	struct puppet_cqe cqe = nic_take_send(&rig);

	CHECK_EQ(move_qp(rig.qp, IBV_QPS_RTR), EINVAL);
	CHECK_EQ(ibv_modify_qp(rig.qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT), EOPNOTSUPP);
	CHECK_OK(ibv_modify_qp(rig.qp, &attr, IBV_QP_QKEY));
	CHECK_EQ(rig.qp->state, IBV_QPS_RTS);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_SQD));
	rig_check_send_room(&rig, 1);
	nic_write(&rig, cqe);
	rig_expect(&rig, 1);
}

static void read_service_level(void *sl)
{
	/* No query reports the service level, so it is read from the driver's part of the create command. */
	*(uint8_t *)sl = command_bytes(UVERBS_ATTR_UHW_IN)[18];
}

CASE(service_level)
{
	struct rig rig = rig_open();

	for (uint8_t sl = 0, sent = 0xff; sl <= 8; sl += 8) {
		after_next_command(read_service_level, &sent);
		MUST(try_efa_qp(rig_qp_attr(&rig, 8), EFA_ATTR(.sl = sl)));
		CHECK_EQ(sent, sl);
	}
}

static void check_wqs(struct rig *rig, uint32_t wqe_size, uint32_t depth, uint32_t descriptors)
{
	uint32_t batch = setting("max_tx_batch") ? setting("max_tx_batch") * 64 / wqe_size : UINT16_MAX;
	size_t page = sysconf(_SC_PAGESIZE);
	struct efadv_wq_attr sq, rq;

	if (setting("min_sq_wr") && batch >= depth)
		batch = depth - 1;
	memset(&sq, 0xff, sizeof(sq));
	memset(&rq, 0xff, sizeof(rq));
	CHECK_OK(efadv_query_qp_wqs(rig->qp, &sq, &rq, sizeof(sq)));
	CHECK(!sq.comp_mask && !rq.comp_mask && !rq.caps);
	CHECK(all_bytes_are(sq.reserved, 2, 0) && all_bytes_are(rq.reserved, 2, 0));
	CHECK_EQ(sq.entry_size, wqe_size);
	CHECK_EQ(sq.num_entries, depth);
	CHECK_EQ(sq.max_batch, batch);
	CHECK_EQ(sq.caps, setting("request_id_64") ? EFADV_WQ_CAPS_64_BIT_REQ_ID : 0);
	CHECK_EQ((uintptr_t)sq.buffer % page, setting("llq_offset"));
	CHECK_EQ((uintptr_t)sq.doorbell % page, setting("sq_doorbell_offset"));
	CHECK_EQ(rq.entry_size, 16);
	CHECK_EQ(rq.num_entries, descriptors);
	CHECK_EQ(rq.max_batch, descriptors);
	CHECK_EQ((uintptr_t)rq.doorbell % page, setting("rq_doorbell_offset"));
	rig_destroy_qp(rig);
}

CASE(query_work_queues, SHAPES)
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);

	rig_create_qp(&rig, attr, NULL);
	check_wqs(&rig, 64, 8, 16);
	attr.cap = (struct ibv_qp_cap){ 64, 6, 1, 3, 0 };
	rig_create_qp(&rig, attr, NULL);
	check_wqs(&rig, 64, 64, 32);
	rig_create_qp(&rig, attr, &EFA_ATTR(.flags = EFADV_QP_FLAGS_INLINE_WRITE));
	check_wqs(&rig, 128, 64, 32);
	attr.cap.max_inline_data = 33;
	rig_create_qp(&rig, attr, NULL);
	check_wqs(&rig, 128, 64, 32);
	rig_close(&rig);
}
