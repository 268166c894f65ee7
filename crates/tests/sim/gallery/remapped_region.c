/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A registered range is unmapped and mapped anew, and a peer writes with the old key. */
#include <sys/mman.h>

#include "../c/support.h"

static void *map(void *at)
{
	return mmap(at, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void write_to_new_pages(bool register_again)
{
	struct rig a = END(), b = END();

	b.memory = map(NULL);
	b.mr = MUST(ibv_reg_mr(b.pd, b.memory, 4096, ACCESS_ALL));
	CHECK_OK(munmap(b.memory, 4096));
	CHECK(map(b.memory) == b.memory);
	if (register_again)
		b.mr = MUST(ibv_reg_mr(b.pd, b.memory, 4096, ACCESS_ALL));
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 4096);
	EXPECT(&a, OK);
}

CASE(mistake, "stale-registration: a peer's write") { write_to_new_pages(false); }
CASE(twin) { write_to_new_pages(true); }
