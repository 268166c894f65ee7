// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "mappings.h"

#include <sys/mman.h>

#include "harness.h"
#include "tap.h"

/* A sanitizer maps memory before its checks can run. */
#define UNCHECKED __attribute__((no_sanitize("address")))

struct mappings mappings;

static struct mapping {
	char *start;
	size_t length;
} table[512];

static size_t whole_pages(size_t length)
{
	return (length + getpagesize() - 1) & -(size_t)getpagesize();
}

static void *map_device(size_t length, int protection, int flags, off_t key)
{
	const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
	const size_t page = getpagesize(), span = whole_pages(length) + 2 * page;
	int error = mappings.before ? mappings.before(length, protection, flags, key) : 0;

	if (error || span <= 2 * page) {
		errno = error ? error : EINVAL;
		return MAP_FAILED;
	}
	char *guarded = NEXT(mmap)(NULL, span, PROT_NONE, anonymous, -1, 0);

	if (guarded == MAP_FAILED)
		return MAP_FAILED;
	char *start = NEXT(mmap)(guarded + page, length, protection,
				 MAP_FIXED | (mappings.anonymous ? anonymous : flags),
				 mappings.anonymous ? -1 : tap.device_fd, mappings.anonymous ? 0 : key);

	if (start == MAP_FAILED) {
		NEXT(munmap)(guarded, span);
		return MAP_FAILED;
	}
	CHECK(mappings.count < (long)ARRAY_SIZE(table));
	table[mappings.count++] = (struct mapping){ start, whole_pages(length) };
	mappings.bytes += whole_pages(length);
	return start;
}

UNCHECKED void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t key)
{
	if (fd < 0 || fd != tap.device_fd)
		return NEXT(mmap)(address, length, protection, flags, fd, key);
	return map_device(length, protection, flags, key);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

UNCHECKED int munmap(void *address, size_t length)
{
	char *start = address;

	for (struct mapping *known = table; known < table + mappings.count; known++) {
		if (start >= known->start + known->length || start + length <= known->start)
			continue;
		if (start != known->start || whole_pages(length) != known->length)
			FAIL("munmap(%p, %zu) does not match the mapping of %zu bytes at %p", address,
			     length, known->length, known->start);
		mappings.bytes -= known->length;
		*known = table[--mappings.count];
		return NEXT(munmap)(start - getpagesize(), whole_pages(length) + 2 * getpagesize());
	}
	return NEXT(munmap)(address, length);
}

bool is_device_memory(const void *start, size_t length)
{
	for (struct mapping *known = table; known < table + mappings.count; known++) {
		size_t offset = (const char *)start - known->start;

		if (offset < known->length && length <= known->length - offset)
			return true;
	}
	return false;
}
