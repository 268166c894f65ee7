// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "quarantine.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include "harness.h"
#include "heap.h"
#include "scheduler.h"

enum { PAGE = 4096, ARENA_PAGES = 4096 };

static enum { OFF, PROTECTING, RELAXED } mode;
static uint8_t arena[ARENA_PAGES][PAGE] __attribute__((aligned(PAGE)));
/* At the first page of each block that is not yet freed: its number of pages. */
static size_t block_pages[ARENA_PAGES];
static size_t pages_used, blocks_held;

static bool is_watched(const void *caller)
{
	return mode != OFF && is_provider_code(caller);
}

static void *allocate(size_t size, uint8_t fill)
{
	size_t first = pages_used;

	block_pages[first] = size ? (size + PAGE - 1) / PAGE : 1;
	pages_used += block_pages[first];
	CHECK(pages_used < ARENA_PAGES);
	blocks_held++;
	return memset(arena[first], fill, size);
}

/* Returns false if the block is not one of the arena's. */
static bool release(void *block)
{
	size_t first = ((uintptr_t)block - (uintptr_t)arena) / PAGE;

	if (first >= ARENA_PAGES)
		return false;
	if (block != arena[first] || !block_pages[first])
		FAIL("the provider freed %p, which is not allocated", block);
	if (mode == PROTECTING)
		CHECK_OK(mprotect(block, block_pages[first] * PAGE, PROT_NONE));
	block_pages[first] = 0;
	blocks_held--;
	return true;
}

static void *on_allocation(struct allocation allocation)
{
	if (!is_watched(allocation.caller))
		return heap_forward(allocation);
	return allocate(allocation.size, allocation.zeroed ? 0 : 0xa5);
}

static void on_free(void *block)
{
	if (!release(block))
		heap_forward_free(block);
}

/* A passive device never looks at a ring or a doorbell, so plain memory will do, and is far cheaper. */
void *mmap(void *start, size_t length, int access, int flags, int fd, off_t offset)
{
	if (is_watched(__builtin_return_address(0)))
		return allocate(length, 0);
	return NEXT(mmap)(start, length, access, flags, fd, offset);
}

void *mmap64(void *start, size_t length, int access, int flags, int fd, off64_t offset) __attribute__((alias("mmap")));

int munmap(void *start, size_t length)
{
	return release(start) ? 0 : syscall(SYS_munmap, start, length);
}

void quarantine_begin(void)
{
	heap = (struct heap){ on_allocation, on_free };
	mode = PROTECTING;
}

void quarantine_relax(void)
{
	if (mode == PROTECTING)
		mode = RELAXED;
}

void quarantine_end(void)
{
	if (blocks_held)
		FAIL("the provider leaked %zu blocks or mappings", blocks_held);
	/* A provider whose allocations passed this file by would never be caught. */
	CHECK(mode == OFF || pages_used);
	mode = OFF;
	CHECK_OK(mprotect(arena, pages_used * PAGE, PROT_READ | PROT_WRITE));
	pages_used = 0;
}
