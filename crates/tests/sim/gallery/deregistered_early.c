/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A region is deregistered before the completion of its send is polled. */
#include "../c/support.h"

static void send_and_deregister(bool wait_first)
{
	struct rig a = END(), b = END();

	receive(&b, 0, 64);
	send_to(&a, b.qp->qp_num, 0, 64);
	if (wait_first)
		EXPECT(&a, OK);
	CHECK_OK(ibv_dereg_mr(a.mr));
	if (!wait_first)
		wait_wc(a.cq);
}

CASE(mistake, "deregistered-early: send") { send_and_deregister(false); }
CASE(twin) { send_and_deregister(true); }
