/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A buffer is refilled straight after the post, as only an inline one may be. */
#include "../c/support.h"

static void send_and_refill(bool wait_first)
{
	struct rig a = END(), b = END();

	receive(&b, 0, 1024);
	send_to(&a, b.qp->qp_num, 0, 1024);
	if (wait_first)
		EXPECT(&a, OK);
	memset(a.memory, 1, 1024);
	if (!wait_first)
		EXPECT(&a, OK);
}

CASE(mistake, "source-changed: send") { send_and_refill(false); }
CASE(twin) { send_and_refill(true); }
