/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* More requests are outstanding than the CQ holds, in a program that polls with ibv_start_poll. */
#include "../c/support.h"

static void write_forty(uint32_t cq_depth)
{
	variant.extended = true;
	struct rig a = END(.cq_depth = cq_depth), b = END();

	rdma(&a, &b, IBV_WR_RDMA_WRITE, 8);
	rig_wait(&a);
	for (int i = 0; i < 40; i++) {
		rdma(&a, &b, IBV_WR_RDMA_WRITE, 8);
		/* They complete one at a time, so the rings alone do not show the overrun. */
		settle(&a);
	}
}

CASE(mistake, "CQ overrun") { write_forty(16); }
CASE(twin) { write_forty(64); }
