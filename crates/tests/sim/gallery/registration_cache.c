/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Registrations are cached by address, and `free` gives the pages back behind the cache's back. */
#include "../c/support.h"

/* glibc gives a block of this size a mapping of its own. */
enum { SIZE = 64 << 20 };

static void send_from_new_blocks(bool drop_on_free)
{
	struct rig a = END(), b = END();
	struct ibv_mr *cached = NULL;

	for (int round = 1; round <= 3; round++) {
		uint8_t *block = memset(MUST(malloc(SIZE)), round, 64);

		if (!cached || cached->addr != block)
			cached = MUST(ibv_reg_mr(a.pd, block, 64, 0));
		receive(&b, 0, 64);
		CHECK_OK(post_send(a.qp, 0, sge_at(cached, 0, 64), a.ah, b.qp->qp_num));
		EXPECT(&a, OK);
		if (drop_on_free) {
			CHECK_OK(ibv_dereg_mr(cached));
			cached = NULL;
		}
		free(block);
	}
}

CASE(mistake, "stale-registration: send") { send_from_new_blocks(false); }
CASE(twin) { send_from_new_blocks(true); }
