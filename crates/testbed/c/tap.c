// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "tap.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "harness.h"

#define NEXT(function)                                                          \
	({                                                                      \
		static __typeof__(function) *next_;                             \
		next_ ? next_ : (next_ = dlsym(RTLD_NEXT, #function));          \
	})
/* A sanitizer maps memory before its checks can run. */
#define UNCHECKED __attribute__((no_sanitize("address")))

struct tap tap;

static int device_fd = -1;
static struct mapping {
	char *start;
	size_t length;
} mappings[512];

attribute_t *find_attribute(command_t *command, uint16_t id)
{
	for (int i = 0; i < command->num_attrs; i++)
		if (command->attrs[i].attr_id == id)
			return &command->attrs[i];
	return NULL;
}

void *output_of(const attribute_t *attribute)
{
	return (void *)(uintptr_t)attribute->data;
}

void *input_of(attribute_t *attribute)
{
	return attribute->len <= sizeof(attribute->data) ? &attribute->data : output_of(attribute);
}

enum command_id identify(command_t *command)
{
	const int write_number = 2;

	if (command->object_id || command->method_id)
		return METHOD(command->object_id, command->method_id);
	uint32_t number = MUST(find_attribute(command, write_number))->data;

	/* The top bit marks an extended command. */
	return WRITE((number & 0x7f) | (number >> 31) << 7);
}

int tap_forward(command_t *command)
{
	if (NEXT(ioctl)(device_fd, RDMA_VERBS_IOCTL, command))
		return errno;
	return 0;
}

static int objects_made_by(enum command_id id)
{
	switch (id) {
	case ALLOC_PD:
	case CREATE_AH:
	case CREATE_COUNTER:
	case CREATE_CQ:
	case CREATE_QP:
	case REG_DMABUF_MR:
	case REG_MR:
		return 1;
	case DEALLOC_PD:
	case DEREG_MR:
	case DESTROY_AH:
	case DESTROY_COUNTER:
	case DESTROY_CQ:
	case DESTROY_QP:
		return -1;
	default:
		return 0;
	}
}

int ioctl(int fd, unsigned long request, ...)
{
	int earlier_errno = errno;
	va_list arguments;

	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);

	va_end(arguments);
	if (request != RDMA_VERBS_IOCTL)
		return NEXT(ioctl)(fd, request, argument);
	device_fd = fd;
	int error = tap.command ? tap.command(argument) : tap_forward(argument);

	if (!error)
		tap.kernel_objects += objects_made_by(identify(argument));
	errno = error ? error : earlier_errno;
	return error ? -1 : 0;
}

static size_t whole_pages(size_t length)
{
	return (length + getpagesize() - 1) & -(size_t)getpagesize();
}

static void *map_device(size_t length, int protection, int flags, off_t key)
{
	const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
	const size_t page = getpagesize(), span = whole_pages(length) + 2 * page;
	int error = tap.mapping ? tap.mapping(length, protection, flags, key) : 0;

	if (error || span <= 2 * page) {
		errno = error ? error : EINVAL;
		return MAP_FAILED;
	}
	char *guarded = NEXT(mmap)(NULL, span, PROT_NONE, anonymous, -1, 0);

	if (guarded == MAP_FAILED)
		return MAP_FAILED;
	char *start = NEXT(mmap)(guarded + page, length, protection,
				 MAP_FIXED | (tap.anonymous ? anonymous : flags),
				 tap.anonymous ? -1 : device_fd, tap.anonymous ? 0 : key);

	if (start == MAP_FAILED) {
		NEXT(munmap)(guarded, span);
		return MAP_FAILED;
	}
	CHECK(tap.mappings < (long)ARRAY_SIZE(mappings));
	mappings[tap.mappings++] = (struct mapping){ start, whole_pages(length) };
	tap.mapped_bytes += whole_pages(length);
	return start;
}

UNCHECKED void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t key)
{
	if (fd < 0 || fd != device_fd)
		return NEXT(mmap)(address, length, protection, flags, fd, key);
	return map_device(length, protection, flags, key);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

UNCHECKED int munmap(void *address, size_t length)
{
	char *start = address;

	for (struct mapping *known = mappings; known < mappings + tap.mappings; known++) {
		if (start >= known->start + known->length || start + length <= known->start)
			continue;
		if (start != known->start || whole_pages(length) != known->length)
			FAIL("munmap(%p, %zu) does not match the mapping of %zu bytes at %p", address,
			     length, known->length, known->start);
		tap.mapped_bytes -= known->length;
		*known = mappings[--tap.mappings];
		return NEXT(munmap)(start - getpagesize(), whole_pages(length) + 2 * getpagesize());
	}
	return NEXT(munmap)(address, length);
}

bool tap_is_mapped(const void *start, size_t length)
{
	for (struct mapping *known = mappings; known < mappings + tap.mappings; known++) {
		size_t offset = (const char *)start - known->start;

		if (offset < known->length && length <= known->length - offset)
			return true;
	}
	return false;
}
