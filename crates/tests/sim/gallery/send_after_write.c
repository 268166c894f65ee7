/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A message says that the write before it has arrived. It can overtake that write. */
#include "../c/support.h"

static void hand_over(bool wait_for_the_write)
{
	struct rig a = END(), b = END();

	for (int round = 1; round <= 20; round++) {
		memset(a.memory, round, 4096);
		CHECK_OK(post_recv(b.qp, 0, sge_at(b.mr, 4096, 1)));
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 4096);
		if (wait_for_the_write)
			EXPECT(&a, OK);
		send_to(&a, b.qp->qp_num, 0, 1);
		while (!ibv_poll_cq(b.cq, 1, &(struct ibv_wc){ 0 }))
			;
		CHECK(all_bytes_are(b.memory, 4096, round));
		for (int left = wait_for_the_write ? 1 : 2; left; left--)
			EXPECT(&a, OK);
	}
}

CASE(mistake, "all_bytes_are") { hand_over(false); }
CASE(twin) { hand_over(true); }
