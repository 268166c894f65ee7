// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* What a provider takes from the heap. */
#include "heap.h"
#include "rig.h"

static void send_and_complete(struct rig *rig, uint32_t count)
{
	CHECK_OK(rig_send_batch(rig, 0, count));
	for (uint32_t i = 0; i < count; i++) {
		nic_write(rig, nic_take_send(rig));
		rig_expect(rig, i);
	}
}

VARIANT_CASE(the_data_path_allocates_nothing, PASSIVE SHAPES)
{
	enum { DEPTH = 1024, QPS = 20 };
	struct rig rigs[QPS] = { rig_start(DEPTH) }, *rig = rigs, doomed = *rig;
	long before = allocations_made;

	for (int i = 1; i < QPS; i++) {
		rigs[i] = *rig;
		rig_add_qp(&rigs[i], rig_qp_attr(rig, 8), NULL);
	}
	rig_reset_qp(&rigs[1]);
	rig_add_qp(&doomed, rig_qp_attr(rig, 8), NULL);
	rig_completed_send(&doomed, 1);
	rig->nic_cq = doomed.nic_cq;
	rig_destroy_qp(&doomed);
	/* Creation allocates, so the count does see the provider. */
	CHECK(allocations_made > before);

	before = allocations_made;
	CHECK_POLL(rig, EINVAL);
	CHECK_OK(ibv_req_notify_cq(rig->cq, 0));
	for (uint32_t count = 1; count <= DEPTH; count *= 2) {
		send_and_complete(rig, count);
		send_and_complete(rig, count / 2 + 1);
	}
	ibv_wr_start(rig->qpx);
	for (int i = 0; i <= DEPTH; i++)
		rig_wr_send(rig, i);
	CHECK_EQ(ibv_wr_complete(rig->qpx), ENOMEM);
	/* A QP's first completion must not allocate either. The rigs share one CQ, so each takes over nic_cq. */
	for (int i = 1; i < QPS; i++) {
		rigs[i].nic_cq = rigs[i - 1].nic_cq;
		rig_check_send_room(&rigs[i], 0);
		rig_check_recv_room(&rigs[i], 0);
	}
	CHECK_EQ(allocations_made - before, 0);
}

static void cycle_qp(struct rig *rig, bool polled)
{
	rig_add_qp(rig, rig_qp_attr(rig, 8), NULL);
	if (polled) {
		rig_completed_send(rig, 1);
		rig_expect(rig, 1);
		rig_completed_recv(rig, 2);
		rig_expect(rig, 2);
	}
	rig_reset_qp(rig);
	CHECK_OK(rig_send(rig, 3));
	CHECK_OK(rig_recv(rig, 4));
	rig_destroy_qp(rig);
}

/* A provider may leave a destroyed QP's memory for a poller to free, but there may never be a poller. */
CASE(a_cq_does_not_grow_as_qps_come_and_go,
     PASSIVE "max_qp=8 qp_number_reuse=true,false with_single_threaded=false,true with_polls=0,20,1000")
{
	for (int kind = 0; kind < 4; kind++) {
		variant = (struct variant){ .thread_domain = kind & 1, .extended = kind & 2 };
		struct rig rig = rig_open();
		struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 8);
		long settled = 0;

		attr.comp_mask |= IBV_CQ_INIT_ATTR_MASK_FLAGS;
		attr.flags = setting("with_single_threaded") ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0;
		rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
		for (unsigned int round = 1; round <= 72; round++) {
			cycle_qp(&rig, round <= setting("with_polls"));
			/* By now every QP number has been used. */
			if (round == 32)
				settled = live_blocks;
		}
		CHECK(live_blocks <= settled);
		rig_close(&rig);
	}
}
