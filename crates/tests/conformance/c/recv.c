// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The receive queue: its descriptors, its room and what it refuses. */
#include "rig.h"

static struct rig start(uint32_t depth, uint32_t max_sges)
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, depth);

	attr.cap.max_recv_sge = max_sges;
	rig_add_qp(&rig, attr, NULL);
	return rig;
}

VARIANT_CASE(descriptors, PASSIVE "shape=id64,id16-split")
{
	/* A descriptor has 16 bits for the length and 24 for the lkey. */
	struct ibv_sge sges[] = {
		{ 0xa1a2a3a4a5a6a7a8, 0x1234, 0xffb2b3b4 },
		{ 0x1112131415161718, 0x10000, 0x00323334 },
		{ 0x4142434445464748, 0xffff, 0x40626364 },
	};
	const uint16_t lengths[] = { 0x1234, 0xffff, 0xffff };
	struct rig rig = start(2, 3);
	uint32_t descriptors = 0;

	/* There are enough rounds for some requests to straddle the end of the ring. */
	for (uint64_t round = 0; round < 12; round++) {
		struct ibv_recv_wr *bad, wr = { .wr_id = ~round, .sg_list = sges, .num_sge = 3 - round % 3 };
		struct puppet_recv recv;

		CHECK_OK(ibv_post_recv(rig.qp, &wr, &bad));
		CHECK_EQ(*rig.nic.rq.doorbell, descriptors += wr.num_sge);
		CHECK(puppet_take_recv(&rig.nic, &recv));
		CHECK_EQ(recv.count, wr.num_sge);
		for (unsigned int i = 0; i < recv.count; i++) {
			uint32_t marks = (i ? 0 : PUPPET_RECV_FIRST) |
					 (i + 1 < recv.count ? 0 : PUPPET_RECV_LAST);

			CHECK_EQ(recv.descs[i].addr, sges[i].addr);
			CHECK_EQ(recv.descs[i].length, lengths[i]);
			CHECK_EQ(recv.descs[i].lkey_ctrl, (sges[i].lkey & PUPPET_RECV_LKEY) | marks);
			CHECK_EQ(recv.descs[i].req_id, i ? 0 : recv.req_id);
		}
		nic_write(&rig, puppet_recv_cqe(&rig.nic, &recv, 8));
		rig_expect(&rig, ~round);
	}
}

VARIANT_CASE(a_full_queue_is_enomem_at_the_reported_depth, PASSIVE SHAPES)
{
	for (uint32_t max_sges = 1; max_sges <= 3; max_sges++) {
		struct rig rig = start(6, max_sges);
		uint64_t depth = max_sges == 3 ? 10 : 8;

		CHECK_EQ(rig.cap.max_recv_wr, depth);
		rig_check_recv_room(&rig, 0);
		for (uint64_t wr_id = 0; wr_id < 40; wr_id++) {
			if (wr_id >= depth) {
				CHECK_EQ(rig_recv(&rig, 99), ENOMEM);
				rig_expect(&rig, wr_id - depth);
			}
			rig_completed_recv(&rig, wr_id);
		}
		rig_close(&rig);
	}
}

VARIANT_CASE(a_chain_is_posted_up_to_its_bad_request, PASSIVE)
{
	struct rig rig = start(4, 2);
	struct ibv_sge sges[3] = { 0 };
	struct ibv_recv_wr wrs[6], *bad;

	for (size_t i = 0; i < ARRAY_SIZE(wrs); i++)
		wrs[i] = (struct ibv_recv_wr){ i, i + 1 < ARRAY_SIZE(wrs) ? &wrs[i + 1] : NULL, sges, 2 };
	wrs[1].num_sge = 3;
	CHECK_EQ(ibv_post_recv(rig.qp, wrs, &bad), EINVAL);
	CHECK(bad == &wrs[1]);
	CHECK_EQ(puppet_pending(&rig.nic.rq), 2);
	CHECK_EQ(ibv_post_recv(rig.qp, &wrs[2], &bad), ENOMEM);
	CHECK(bad == &wrs[5]);
	/* Too many SGEs are noticed before a full queue. */
	CHECK_EQ(ibv_post_recv(rig.qp, &wrs[1], &bad), EINVAL);
	CHECK_OK(ibv_post_recv(rig.qp, NULL, &bad));

	CHECK_EQ(puppet_complete_recvs(&rig.nic, &rig.nic_cq, 0, 8), 4);
	for (uint64_t wr_id = 0; wr_id < 5; wr_id += wr_id ? 1 : 2)
		rig_expect(&rig, wr_id);
}

CASE(counts_wrap_at_16_bits, PASSIVE)
{
	struct rig rig = start(5, 3);
	struct ibv_sge sges[3] = { 0 };

	for (uint64_t wr_id = 1; wr_id < 0x10010; wr_id++) {
		struct ibv_recv_wr *bad, wr = { wr_id, NULL, sges, 3 };

		CHECK_OK(ibv_post_recv(rig.qp, &wr, &bad));
		CHECK_EQ(*rig.nic.rq.doorbell, 3 * wr_id & 0xffff);
		nic_write(&rig, nic_take_recv(&rig));
		rig_expect(&rig, wr_id);
	}
	rig_check_recv_room(&rig, 0);
}
