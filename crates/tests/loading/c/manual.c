/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Runs the example of efadv_create_comp_cntr(3), which its runner puts in this header. */
#include "example.h"
#include "rig.h"

/* Far more writes than the send queue holds, and than the counter can count. */
CASE(a_counter_that_wraps_is_waited_for, "max_counter_value=20")
{
	struct rig rig = rig_open();
	struct ibv_comp_cntr_caps caps;
	static uint64_t word;
	struct ibv_comp_cntr *counter = MUST(count_in(rig.context, &word));
	struct ibv_qp_attach_comp_cntr_attr counted = { .op_mask = IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE };

	CHECK_OK(ibv_query_comp_cntr_caps(rig.context, &caps));
	rig_create_qp(&rig, rig_qp_attr(&rig, 16), NULL);
	CHECK_OK(ibv_qp_attach_comp_cntr(rig.qp, counter, &counted));
	ready_qp(rig.qp);
	for (int round = 1; round <= 20; round++) {
		uint64_t start = word;

		ibv_wr_start(rig.qpx);
		for (int i = 0; i < 8; i++) {
			ibv_wr_rdma_write(rig_wr(&rig, i), rig.mr->rkey, (uintptr_t)rig.memory + 64);
			rig_wr_address(&rig);
			rig_wr_sge(&rig, 0, 8);
		}
		CHECK_OK(ibv_wr_complete(rig.qpx));
		CHECK_OK(wait_for(counter, rig.cq, caps.max_value, start, 8));
		CHECK_EQ(word, round * 8 % 21);
	}
}
