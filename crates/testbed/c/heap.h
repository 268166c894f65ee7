/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Replaces malloc() and its relatives, to count, fail or divert allocations. Those of efa-sim's
 * preloaded library do not come this way.
 */
#ifndef HEAP_H
#define HEAP_H

#include <stdbool.h>
#include <stddef.h>

/* A call of malloc(), calloc() or posix_memalign(). */
struct allocation {
	const void *caller; /* the address that it returns to */
	size_t size;
	size_t alignment; /* 0 for that of malloc() */
	bool zeroed;
};

struct heap {
	/* Runs in place of each allocation but realloc(). NULL makes the call fail with ENOMEM. */
	void *(*allocate)(struct allocation allocation);
	/* Runs in place of each free() of a block. */
	void (*release)(void *block);
};

extern struct heap heap;

/* How many allocations this thread has asked for, and how many blocks it got less those that it freed. */
extern __thread long allocations_made, live_blocks;

/* These pass a call on to the C library. */
void *heap_forward(struct allocation allocation);
void heap_forward_free(void *block);

#endif
