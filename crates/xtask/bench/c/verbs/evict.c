/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "evict.h"

#include <malloc.h>

#include "measure.h"

enum { CACHE_LINE = 64 };

static uintptr_t heap_start;

static void evict(uintptr_t start, uintptr_t end)
{
	start -= start % CACHE_LINE;
#ifdef __x86_64__
	for (uintptr_t line = start; line < end; line += CACHE_LINE)
		__builtin_ia32_clflush((const void *)line);
	__builtin_ia32_mfence();
#else
	for (uintptr_t line = start; line < end; line += CACHE_LINE)
		__asm__ volatile("dc civac, %0" ::"r"(line) : "memory");
	__asm__ volatile("dsb sy" ::: "memory");
#endif
}

void evict_completions(const struct queues *queues)
{
	const struct puppet_cq *cq = &queues->puppet;

	evict((uintptr_t)cq->ring, (uintptr_t)cq->ring + (size_t)cq->sub_cqs * cq->depth * cq->entry_size);
}

void keep_state_in_heap(void)
{
	FILE *maps = MUST(fopen("/proc/self/maps", "r"));
	char line[512];

	REQUIRE(mallopt(M_MMAP_MAX, 0));
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, "[heap]") && !heap_start)
			heap_start = strtoull(line, NULL, 16);
	fclose(maps);
}

static bool is_in_heap(const void *object)
{
	return heap_start && heap_start <= (uintptr_t)object && object < sbrk(0);
}

void evict_state(const struct queues *queues)
{
	REQUIRE(is_in_heap(queues) && is_in_heap(queues->qp) && is_in_heap(queues->cq));
	evict(heap_start, (uintptr_t)queues);
	evict((uintptr_t)&queues->lanes[queues->lane_count], (uintptr_t)sbrk(0));
}
