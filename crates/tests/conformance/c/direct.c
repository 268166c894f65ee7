// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* An application writes WQEs and rings the doorbell itself, and polls through the verbs. */
#include "wqe.h"

/* Posts the queue's WQE number `index`: an inline send of its own id. */
static void post_directly(struct rig *rig, const struct efadv_wq_attr *sq, uint32_t index, uint64_t id)
{
	struct wqe wqe = wqe_for_peer(rig, INLINE, sizeof(id));
	uint64_t high = id >> 16;

	wqe.flags = FIRST_LAST_SIGNALLED | (index / sq->num_entries % 2);
	wqe.req_id = id;
	memcpy(wqe.req_id_high, &high, sizeof(wqe.req_id_high));
	memcpy(wqe.data, &id, sizeof(id));

	volatile uint64_t *slot = (uint64_t *)(sq->buffer + index % sq->num_entries * sq->entry_size);

	for (size_t i = 0; i < sq->entry_size / sizeof(*slot); i++) {
		uint64_t word;

		memcpy(&word, (uint64_t *)&wqe + i, sizeof(word));
		slot[i] = word;
	}
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	*(volatile uint32_t *)sq->doorbell = (uint16_t)(index + 1);
}

VARIANT_CASE(a_send_with_a_64_bit_id_completes_through_the_verbs, ID64_SHAPES)
{
	const uint64_t first_id = 0xfedcba9876543200;
	struct efadv_wq_attr sq, rq;
	struct rig sender, receiver;

	rig_pair(&sender, &receiver, 8);
	CHECK_OK(efadv_query_qp_wqs(sender.qp, &sq, &rq, sizeof(sq)));
	CHECK(sq.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID);
	for (uint32_t i = 0; i < 2 * sq.num_entries + 1; i++) {
		uint64_t id = first_id + i;

		CHECK_OK(post_recv(receiver.qp, i, sge_at(receiver.mr, 0, sizeof(id))));
		post_directly(&sender, &sq, i, id);
		struct ibv_wc wc = rig_expect(&sender, id);

		CHECK(wc.opcode == IBV_WC_SEND && wc.qp_num == sender.qp->qp_num);
		rig_expect(&receiver, i);
		CHECK(!memcmp(receiver.memory, &id, sizeof(id)));
	}
	CHECK_POLL(&sender, ENOENT);
	rig_close(&sender);
	rig_close(&receiver);
}

/* Every way of polling takes a whole ring of such completions, failed ones among them. */
VARIANT_CASE(a_batch_of_them_is_delivered_whole, PASSIVE ID64_SHAPES)
{
	struct rig rig = rig_start(8);
	struct efadv_wq_attr sq, rq;
	struct ibv_wc wcs[8];

	CHECK_OK(efadv_query_qp_wqs(rig.qp, &sq, &rq, sizeof(sq)));
	for (uint32_t i = 0; i < 8; i++) {
		post_directly(&rig, &sq, i, ~(uint64_t)i);
		struct puppet_cqe entry = nic_take_send(&rig);

		entry.status = i == 5;
		nic_write(&rig, entry);
	}
	if (variant.extended) {
		for (int i = 0; i < 8; i++) {
			CHECK_OK(i ? ibv_next_poll(rig.cqx) : start_poll(rig.cqx));
			wcs[i] = read_wc(rig.cqx);
		}
		ibv_end_poll(rig.cqx);
	} else {
		CHECK_EQ(ibv_poll_cq(rig.cq, 8, wcs), 8);
	}
	for (uint32_t i = 0; i < 8; i++) {
		CHECK_EQ(wcs[i].wr_id, ~(uint64_t)i);
		CHECK_EQ(wcs[i].vendor_err, i == 5);
	}
	/* After a reset the queue is the provider's again. */
	rig_reset_qp(&rig);
	rig_check_send_room(&rig, 0);
}
