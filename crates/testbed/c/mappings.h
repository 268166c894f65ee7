/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Replaces mmap(), to count or fail the mappings of the device. Each of them gets an inaccessible
 * page on either side. For one thread only.
 */
#ifndef MAPPINGS_H
#define MAPPINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct mappings {
	/* Runs before each mmap() of the device. If it returns an errno, the mmap() fails with that. */
	int (*before)(size_t length, int protection, int flags, off_t key);
	/* Serves the device's mappings from anonymous memory. */
	bool anonymous;
	/* The mappings that exist now. */
	long count;
	size_t bytes;
};

extern struct mappings mappings;

/* Whether the range lies inside one mapping of the device. */
bool is_device_memory(const void *start, size_t length);

#endif
