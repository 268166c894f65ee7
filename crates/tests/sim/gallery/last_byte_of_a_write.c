/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The last byte of a write is taken as its flag. It can land before the rest. */
#include "../c/support.h"

enum { LENGTH = 8192 };

static void transfer(bool wait_for_the_completion)
{
	struct rig a = END(), b = END();

	for (int round = 1; round <= 100; round++) {
		memset(a.memory, round, LENGTH);
		if (wait_for_the_completion)
			receive(&b, 0, 1);
		rdma(&a, &b, wait_for_the_completion ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE, LENGTH);
		if (wait_for_the_completion)
			EXPECT(&b, OK);
		while (((volatile uint8_t *)b.memory)[LENGTH - 1] != round)
			;
		CHECK(all_bytes_are(b.memory, LENGTH, round));
		EXPECT(&a, OK);
	}
}

CASE(mistake, "all_bytes_are") { transfer(false); }
CASE(twin) { transfer(true); }
