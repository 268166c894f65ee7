/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * An allocator that gives no more than the C standard promises. A block is full of rubbish, is
 * aligned only for what could fit in it, and is spoilt when it is freed. There is no
 * malloc_usable_size, and the C library's would take the rubbish before a block for its own header.
 */
#include <stdatomic.h>

#include "harness.h"

enum { RUBBISH = 0xa5, ARENA_BYTES = 1 << 28 };

/* This lies before each block. */
struct header {
	size_t size;
	uint8_t rubbish[8];
};

static _Alignas(16) uint8_t arena[ARENA_BYTES];
static _Atomic size_t used;

void *aligned_alloc(size_t alignment, size_t size)
{
	if (size > ARENA_BYTES) {
		errno = ENOMEM;
		return NULL;
	}
	size_t span = sizeof(struct header) + 3 * alignment + size, start = atomic_fetch_add(&used, span);

	CHECK(start + span <= ARENA_BYTES);
	uintptr_t least = (uintptr_t)memset(arena + start, RUBBISH, span) + sizeof(struct header);
	/* An odd multiple of the alignment is aligned to nothing more. */
	uintptr_t block = ((least + alignment - 1) / alignment | 1) * alignment;

	((struct header *)block)[-1].size = size;
	return (void *)block;
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
	*block = aligned_alloc(alignment, size);
	return *block ? 0 : ENOMEM;
}

static void *allocate(size_t size)
{
	return aligned_alloc(size < 16 ? 8 : 16, size);
}

void *malloc(size_t size)
{
	return allocate(size);
}

void *calloc(size_t count, size_t size)
{
	/* The compiler would turn malloc() and memset() into a call of calloc(). */
	void *block = allocate(__builtin_mul_overflow(count, size, &size) ? SIZE_MAX : size);

	return block ? memset(block, 0, size) : NULL;
}

void free(void *block)
{
	if (block)
		memset(block, RUBBISH, ((struct header *)block)[-1].size);
}

void *realloc(void *old, size_t size)
{
	void *block = malloc(size);

	if (block && old) {
		size_t old_size = ((struct header *)old)[-1].size;

		memcpy(block, old, old_size < size ? old_size : size);
		free(old);
	}
	return block;
}
