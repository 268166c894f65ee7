// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Entries that the device writes after their QP was destroyed or reset. A 64-bit id has no room
 * for a generation, so such a send cannot be told from one of the QP that now has the number.
 */
#include "rig.h"

/* Leaves a send in flight, replaces or resets the QP, and returns that send's entry. */
static struct puppet_cqe abandon_a_send(struct rig *rig, uint64_t wr_id)
{
	uint32_t qp_num = rig->qp->qp_num;

	CHECK_OK(rig_send(rig, wr_id));
	struct puppet_cqe entry = nic_take_send(rig);

	if (setting("with_reset")) {
		rig_reset_qp(rig);
	} else {
		rig_destroy_qp(rig);
		rig_add_qp(rig, rig_qp_attr(rig, 8), NULL);
		CHECK_EQ(rig->qp->qp_num, qp_num);
	}
	return entry;
}

VARIANT_CASE(a_64_bit_send_is_delivered_and_costs_no_other_its_completion,
	     PASSIVE ID64_SHAPES "qp_number_reuse=true with_reset=false,true")
{
	/* The late entry comes before both of the new QP's, between them, or last. */
	for (int place = 0; place < 3; place++) {
		struct rig rig = rig_start(8);
		struct puppet_cqe entries[3];

		entries[place] = abandon_a_send(&rig, place);
		for (int i = 0; i < 3; i++) {
			if (i != place) {
				CHECK_OK(rig_send(&rig, i));
				entries[i] = nic_take_send(&rig);
			}
		}
		for (int i = 0; i < 3; i++)
			nic_write(&rig, entries[i]);
		for (int i = 0; i < 3; i++)
			rig_expect(&rig, i);
		CHECK_POLL(&rig, ENOENT);
		rig_close(&rig);
	}
}

VARIANT_CASE(a_64_bit_send_gives_no_room_beyond_the_depth,
	     PASSIVE ID64_SHAPES "qp_number_reuse=true with_reset=false,true stock=wrong")
{
	struct rig rig = rig_start(8);

	nic_write(&rig, abandon_a_send(&rig, 1));
	rig_expect(&rig, 1);
	trigger_fault();
	rig_check_send_room(&rig, 0);
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(a_16_bit_send_of_a_destroyed_qp_is_stale, PASSIVE ID16_SHAPES "qp_number_reuse=true with_reset=false")
{
	struct rig rig = rig_start(8);
	struct puppet_cqe late = abandon_a_send(&rig, 1);

	CHECK_OK(rig_send(&rig, 2));
	nic_write(&rig, late);
	nic_write(&rig, nic_take_send(&rig));
	CHECK_POLL(&rig, EINVAL);
	rig_expect(&rig, 2);
	rig_check_send_room(&rig, 0);
}
