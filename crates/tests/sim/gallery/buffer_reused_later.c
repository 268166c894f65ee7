/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A buffer is refilled once its write "must have" finished, and the completion is polled afterwards. */
#include "../c/support.h"

static void write_and_refill(bool poll_first)
{
	variant.extended = true;
	struct rig a = END(), b = END();

	rdma(&a, &b, IBV_WR_RDMA_WRITE, MEMORY);
	usleep(5000);
	if (poll_first)
		rig_wait(&a);
	memset(a.memory, 1, MEMORY);
	if (!poll_first)
		rig_wait(&a);
}

CASE(mistake, "source-changed: write") { write_and_refill(false); }
CASE(twin) { write_and_refill(true); }
