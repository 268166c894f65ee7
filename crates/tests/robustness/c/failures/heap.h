/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Counts, and can fail, the allocations that the provider and libibverbs make themselves. */
#ifndef HEAP_H
#define HEAP_H

#include <stdbool.h>

struct heap {
	/* Runs before each allocation. If it returns true, the allocation fails. */
	bool (*refuses)(void);
	long blocks;
};

extern struct heap heap;

void watch_heap(void);

#endif
