// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "heap.h"

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

struct heap heap;
__thread long allocations_made, live_blocks;

void *heap_forward(struct allocation allocation)
{
	if (allocation.alignment)
		return __libc_memalign(allocation.alignment, allocation.size);
	return allocation.zeroed ? __libc_calloc(1, allocation.size) : __libc_malloc(allocation.size);
}

void heap_forward_free(void *block)
{
	__libc_free(block);
}

static void *allocate(struct allocation allocation)
{
	void *block = (heap.allocate ?: heap_forward)(allocation);

	allocations_made++;
	live_blocks += block != NULL;
	if (!block)
		errno = ENOMEM;
	return block;
}

void *malloc(size_t size)
{
	return allocate((struct allocation){ __builtin_return_address(0), size, 0, false });
}

void *calloc(size_t count, size_t size)
{
	if (__builtin_mul_overflow(count, size, &size))
		size = SIZE_MAX;
	return allocate((struct allocation){ __builtin_return_address(0), size, 0, true });
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
	*block = allocate((struct allocation){ __builtin_return_address(0), size, alignment, false });
	return *block ? 0 : ENOMEM;
}

void *realloc(void *block, size_t size)
{
	allocations_made++;
	live_blocks += !block;
	return __libc_realloc(block, size);
}

void free(void *block)
{
	if (!block)
		return;
	live_blocks--;
	(heap.release ?: __libc_free)(block);
}
