// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* A stale entry belongs to no request in flight. A poll consumes it and gives EINVAL. */
#include "rig.h"

/* Leaves entries 1, 2 and 3 of a live QP in the CQ, with an entry of a destroyed QP in each gap. */
static struct rig start_with_stale_entries(void)
{
	struct rig rig = rig_start(8), doomed = rig;

	rig_add_qp(&doomed, rig_qp_attr(&rig, 8), NULL);
	CHECK_OK(rig_send(&doomed, 90));
	CHECK_OK(rig_recv(&doomed, 91));
	rig_completed_send(&rig, 1);
	nic_write(&rig, nic_take_send(&doomed));
	rig_completed_recv(&rig, 2);
	nic_write(&rig, nic_take_recv(&doomed));
	rig_completed_send(&rig, 3);
	rig_destroy_qp(&doomed);
	return rig;
}

VARIANT_CASE(of_a_destroyed_qp, PASSIVE STALE_SHAPES)
{
	struct rig rig = start_with_stale_entries();

	rig_expect(&rig, 1);
	CHECK_POLL(&rig, EINVAL);
	rig_expect(&rig, 2);
	CHECK_POLL(&rig, EINVAL);
	rig_expect(&rig, 3);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

VARIANT_CASE(in_the_middle_of_a_batch, PASSIVE STALE_SHAPES)
{
	struct rig rig = start_with_stale_entries();
	struct ibv_wc wcs[8];

	for (uint64_t wr_id = 1; wr_id <= 3; wr_id++) {
		if (!variant.extended) {
			CHECK_EQ(ibv_poll_cq(rig.cq, 8, wcs), 1);
			CHECK_EQ(wcs[0].wr_id, wr_id);
			continue;
		}
		CHECK_OK(wr_id == 1 ? start_poll(rig.cqx) : ibv_next_poll(rig.cqx));
		CHECK_EQ(rig.cqx->wr_id, wr_id);
		CHECK_EQ(ibv_next_poll(rig.cqx), wr_id < 3 ? EINVAL : ENOENT);
	}
	if (variant.extended)
		ibv_end_poll(rig.cqx);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

/* libfabric reads vendor_err after any error of a poll, and reports it as the cause. */
VARIANT_CASE(has_its_own_vendor_err, PASSIVE STALE_SHAPES)
{
	enum { FLUSHED = 1 };
	struct rig rig = rig_start(8), doomed = rig;

	rig_add_qp(&doomed, rig_qp_attr(&rig, 8), NULL);
	for (int i = 0; i < 2; i++) {
		CHECK_OK(rig_recv(&doomed, 90));
		struct puppet_cqe flushed = nic_take_recv(&doomed);

		flushed.status = FLUSHED;
		rig_completed_send(&rig, i);
		nic_write(&rig, flushed);
	}
	rig_destroy_qp(&doomed);

	rig_expect(&rig, 0);
	CHECK_EQ(start_poll(rig.cqx), EINVAL);
	CHECK_EQ(ibv_wc_read_vendor_err(rig.cqx), FLUSHED);

	CHECK_OK(start_poll(rig.cqx));
	CHECK_EQ(ibv_wc_read_vendor_err(rig.cqx), 0);
	CHECK_EQ(ibv_next_poll(rig.cqx), EINVAL);
	CHECK_EQ(ibv_wc_read_vendor_err(rig.cqx), FLUSHED);
	ibv_end_poll(rig.cqx);
}

VARIANT_CASE(of_a_qp_that_uses_another_cq, PASSIVE STALE_SHAPES "stock=wrong")
{
	struct rig rig = rig_start(8), other = rig;
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, RIG_CQ_DEPTH);
	struct ibv_qp_init_attr_ex qp_attr = rig_qp_attr(&rig, 8);

	qp_attr.send_cq = qp_attr.recv_cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(rig.context, &attr)));
	rig_add_qp(&other, qp_attr, NULL);
	CHECK_OK(rig_send(&other, 1));
	nic_write(&rig, nic_take_send(&other));
	trigger_fault();
	CHECK_POLL(&rig, EINVAL);
}

VARIANT_CASE(of_a_qp_that_differs_in_its_high_bits, PASSIVE STALE_SHAPES)
{
	struct rig rig = rig_start(8);

	CHECK_OK(rig_send(&rig, 1));
	struct puppet_cqe real = nic_take_send(&rig), other = real;

	for (int bit = 0; bit < 16; bit++) {
		other.qp_num = real.qp_num ^ 1 << bit;
		nic_write(&rig, other);
		CHECK_POLL(&rig, EINVAL);
	}
	nic_write(&rig, real);
	rig_expect(&rig, 1);
}

/* Leaves entries of one QP in the CQ, gives its number to another, and polls them. */
static void check_reuse(uint32_t old_depth, uint32_t new_depth, bool sends)
{
	struct rig rig = rig_start(old_depth);
	uint32_t qp_num = rig.qp->qp_num;
	void (*completed)(struct rig *, uint64_t) = sends ? rig_completed_send : rig_completed_recv;

	for (uint32_t i = 0; i < old_depth; i++)
		completed(&rig, 100 + i);
	rig_destroy_qp(&rig);
	rig_add_qp(&rig, rig_qp_attr(&rig, new_depth), NULL);
	CHECK_EQ(rig.qp->qp_num, qp_num);
	for (uint32_t i = 0; i < new_depth; i++)
		completed(&rig, i);

	for (uint32_t i = 0; i < old_depth; i++)
		CHECK_POLL(&rig, EINVAL);
	CHECK_EQ(sends ? rig_send(&rig, 99) : rig_recv(&rig, 99), ENOMEM);
	for (uint32_t i = 0; i < new_depth; i++)
		rig_expect(&rig, i);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
	rig_close(&rig);
}

VARIANT_CASE(of_an_earlier_generation, PASSIVE SHAPES "qp_number_reuse=true")
{
	check_reuse(8, 8, false);
	if (!setting("request_id_64"))
		check_reuse(8, 8, true);
}

VARIANT_CASE(after_reuse_with_64_bit_ids, PASSIVE ID64_SHAPES "qp_number_reuse=true stock=wrong")
{
	trigger_fault();
	check_reuse(8, 8, true);
}

VARIANT_CASE(after_reuse_with_another_depth, PASSIVE ID16_SHAPES "qp_number_reuse=true stock=wrong")
{
	trigger_fault();
	for (int sends = 0; sends < 2; sends++) {
		check_reuse(16, 8, sends);
		check_reuse(8, 32, sends);
	}
}

VARIANT_CASE(of_many_generations_at_once, PASSIVE STALE_SHAPES "qp_number_reuse=true stock=undefined")
{
	struct rig rig = rig_open();
	unsigned int sub_cqs = rig.nic_cq.sub_cqs, stale = 0, live = 0;
	struct ibv_wc wc;
	int error;

	/* Start near the ring's end, so that the stale entries cross it. */
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	for (int i = 0; i < RIG_CQ_DEPTH - 5; i++) {
		rig_completed_send(&rig, 0);
		rig_expect(&rig, 0);
	}
	for (unsigned int generation = 0; generation <= 20; generation++) {
		rig_destroy_qp(&rig);
		rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
		for (unsigned int sub_cq = 0; sub_cq < sub_cqs; sub_cq++) {
			CHECK_OK(rig_send(&rig, generation));
			CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, sub_cq), 1);
		}
	}
	while ((error = rig_poll(&rig, &wc)) != ENOENT) {
		CHECK(error ? error == EINVAL : wc.wr_id == 20);
		*(error ? &stale : &live) += 1;
	}
	CHECK_EQ(stale, 20 * sub_cqs);
	CHECK_EQ(live, sub_cqs);
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(written_before_reset, PASSIVE STALE_SHAPES "stock=wrong")
{
	struct rig rig = rig_start(8);

	rig_completed_send(&rig, 1);
	rig_completed_recv(&rig, 2);
	rig_reset_qp(&rig);
	rig_completed_send(&rig, 3);
	rig_completed_recv(&rig, 4);
	trigger_fault();
	CHECK_POLL(&rig, EINVAL);
	CHECK_POLL(&rig, EINVAL);
	rig_expect(&rig, 3);
	rig_expect(&rig, 4);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

/* Generations wrap, so an old entry can have the id of a new request. */
VARIANT_CASE(written_before_reset_with_a_live_id, PASSIVE STALE_SHAPES "stock=undefined")
{
	struct rig rig = rig_start(8);
	struct puppet_cq at_the_old_entry = rig.nic_cq;

	rig_completed_recv(&rig, 1);
	rig_reset_qp(&rig);
	CHECK_OK(rig_recv(&rig, 2));
	struct puppet_cqe live = nic_take_recv(&rig);

	puppet_write_cqe(&at_the_old_entry, rig.nic_cq.sub_cqs - 1, &live);
	CHECK_POLL(&rig, EINVAL);
	nic_write(&rig, live);
	rig_expect(&rig, 2);
}

static void check_repeated(struct rig *rig, struct puppet_cqe cqe)
{
	nic_write(rig, cqe);
	nic_write(rig, cqe);
	rig_expect(rig, 1);
	CHECK_POLL(rig, EINVAL);
}

VARIANT_CASE(with_an_id_that_is_not_in_flight, PASSIVE STALE_SHAPES "stock=wrong")
{
	struct rig rig = rig_start(8);

	trigger_fault();
	CHECK_OK(rig_recv(&rig, 1));
	check_repeated(&rig, nic_take_recv(&rig));
	/* An entry with a 64-bit id is always delivered, since the application may have posted that send itself. */
	if (!rig.nic.id64) {
		CHECK_OK(rig_send(&rig, 1));
		check_repeated(&rig, nic_take_send(&rig));
	}
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

CASE(with_any_id_but_the_one_in_flight, PASSIVE "shape=id16 stock=wrong")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 5);

	/* Three SGEs give a depth of 5, so some ids of the right generation are out of range. */
	attr.cap.max_recv_sge = 3;
	rig_add_qp(&rig, attr, NULL);
	CHECK_OK(rig_send(&rig, 1));
	CHECK_OK(rig_recv(&rig, 1));
	struct puppet_cqe cqes[] = { nic_take_recv(&rig), nic_take_send(&rig) };

	trigger_fault();
	for (size_t i = 0; i < ARRAY_SIZE(cqes); i++) {
		struct puppet_cqe wrong = cqes[i];

		for (uint32_t step = 1; step <= UINT16_MAX; step++) {
			wrong.req_id = (uint16_t)(cqes[i].req_id + step);
			variant.extended = step % 3;
			nic_write(&rig, wrong);
			CHECK_POLL(&rig, EINVAL);
		}
		nic_write(&rig, cqes[i]);
		rig_expect(&rig, 1);
	}
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}
