/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Programs that break the rules of the rings. Each must be reported, and must fail the run. */
#include "support.h"

static void flip(int byte, uint8_t bits)
{
	struct rig a = END(), b = END();
	uint8_t wqe[64];

	plain_wqe(&b, wqe);
	wqe[byte] ^= bits;
	post_raw(&b, wqe);
	EXPECT(&b, QP_ERROR);
	/* Other QPs carry on. */
	rdma(&a, &a, IBV_WR_RDMA_READ, 8);
	EXPECT(&a, OK);
}

CASE(a_valid_wqe_passes)
{
	struct rig a = END();
	uint8_t wqe[64];

	receive(&a, 0, 8);
	plain_wqe(&a, wqe);
	post_raw(&a, wqe);
	EXPECT(&a, OK);
}

CASE(phase, "=> QP 1: WQE 0: bad phase bit") { flip(3, 0x01); }
CASE(reserved_control_bit, "=> QP 1: WQE 0: a reserved bit") { flip(3, 0x02); }
CASE(reserved_hint_bit, "=> QP 1: WQE 0: a reserved bit") { flip(14, 0x04); }
CASE(reserved_byte, "=> QP 1: WQE 0: a reserved bit") { flip(25, 0x80); }
CASE(last_bit, "=> first and last bits") { flip(3, 0x08); }
CASE(too_many_buffers, "=> more buffers than the device takes") { flip(6, 0x03); }

CASE(wide_id_not_asked_for, "request_id_64=false => no 64-bit request ids")
{
	struct rig a = END();
	uint8_t wqe[64];

	plain_wqe(&a, wqe);
	wqe[26] = 1;
	post_raw(&a, wqe);
	settle(&a);
}

CASE(send_ring_overrun, "=> QP 0: send ring overrun")
{
	struct rig a = END();

	ring(rings_of(&a).sq.doorbell, 65);
	settle(&a);
}

CASE(receive_ring_overrun, "=> QP 0: receive ring overrun")
{
	struct rig a = END();
	struct rings rings = rings_of(&a);

	ring(rings.rq.doorbell, rings.rq.num_entries + 1);
	settle(&a);
}

static void complete_sends(const struct rig *end, int count)
{
	for (int i = 0; i < count; i++) {
		send_to(end, 200, 0, 1);
		settle(end);
	}
}

/* Once a program has the ring's address, its polls are no longer counted. */
static struct rig direct_end(void)
{
	struct rig end = END(.cq_depth = 8);

	CHECK_OK(efadv_query_cq(end.cq, &(struct efadv_cq_attr){ 0 }, sizeof(struct efadv_cq_attr)));
	return end;
}

CASE(cq_never_polled, "=> QP 0: CQ overrun")
{
	struct rig a = direct_end();

	complete_sends(&a, 9);
}

CASE(cq_overrun_in_one_burst, "=> QP 0: CQ overrun")
{
	struct rig a = direct_end();

	complete_sends(&a, 1);
	EXPECT(&a, BAD_DEST_QP);
	for (int i = 0; i < 9; i++)
		receive(&a, 0, 8);
	CHECK_OK(move_qp(a.qp, IBV_QPS_ERR));
}

CASE(cq_overrun_by_one, "=> QP 0: CQ overrun")
{
	struct rig a = END(.cq_depth = 8);

	complete_sends(&a, 1);
	EXPECT(&a, BAD_DEST_QP);
	complete_sends(&a, 9);
}

CASE(cq_overrun_by_its_index, "--strict-cq => QP 0: CQ overrun")
{
	struct rig a = direct_end();

	complete_sends(&a, 1);
	EXPECT(&a, BAD_DEST_QP);
	complete_sends(&a, 9);
}

/* A poll session that runs to the end of the CQ reports no consumer index. */
CASE(a_late_index_is_no_overrun)
{
	struct rig a = END(.cq_depth = 8);
	struct ibv_cq_ex *cq = a.cqx;
	struct ibv_poll_cq_attr attr = { 0 };

	for (int lap = 0; lap < 4; lap++) {
		int polled = 1;

		complete_sends(&a, 8);
		CHECK_OK(ibv_start_poll(cq, &attr));
		while (!ibv_next_poll(cq))
			polled++;
		ibv_end_poll(cq);
		CHECK_EQ(polled, 8);
	}
}

CASE(left_waiting, "manual")
{
	struct rig a = END();

	ring(rings_of(&a).sq.doorbell, 65);
	pause();
}
