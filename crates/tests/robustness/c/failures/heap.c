// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "heap.h"

#include <dlfcn.h>

#include "harness.h"

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void __libc_free(void *block);

struct heap heap;

static void *provider_base, *libibverbs_base;
static void *blocks[1024];

static void *base_of(const void *code)
{
	Dl_info library;

	return dladdr(code, &library) ? library.dli_fbase : NULL;
}

void watch_heap(void)
{
	provider_base = MUST(base_of(efadv_query_device));
	libibverbs_base = MUST(base_of(ibv_open_device));
	CHECK(provider_base != base_of(watch_heap));
}

static void *allocate(const void *caller, size_t count, size_t size, bool zeroed)
{
	void *base = provider_base ? base_of(caller) : NULL;
	bool watched = base && (base == provider_base || base == libibverbs_base);

	if (watched && heap.refuses && heap.refuses()) {
		errno = ENOMEM;
		return NULL;
	}
	void *block = zeroed ? __libc_calloc(count, size) : __libc_malloc(size);

	if (watched && block) {
		CHECK(heap.blocks < (long)ARRAY_SIZE(blocks));
		blocks[heap.blocks++] = block;
	}
	return block;
}

void *malloc(size_t size)
{
	return allocate(__builtin_return_address(0), 1, size, false);
}

void *calloc(size_t count, size_t size)
{
	return allocate(__builtin_return_address(0), count, size, true);
}

void free(void *block)
{
	for (long i = 0; i < heap.blocks; i++)
		if (blocks[i] == block)
			blocks[i] = blocks[--heap.blocks];
	__libc_free(block);
}
