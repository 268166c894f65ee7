/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A write of no bytes, such as a bare notification, has no valid lkey. */
#include "../c/support.h"

static void notify(bool with_a_key)
{
	struct rig a = END(), b = END();
	struct ibv_mr no_region = { .lkey = 0 };

	a.mr = with_a_key ? a.mr : &no_region;
	receive(&b, 0, 1);
	rdma(&a, &b, IBV_WR_RDMA_WRITE_WITH_IMM, 0);
	EXPECT(&a, OK);
}

CASE(mistake, "unproven-request: write") { notify(false); }
CASE(twin) { notify(true); }
