/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Seeded random numbers (SplitMix64), with one stream for each thread. */
#ifndef RANDOM_H
#define RANDOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void seed_random(uint64_t seed);
uint64_t random64(void);
void random_bytes(void *buffer, size_t length);
/* Returns a number from 0 to limit - 1, or 0 if the limit is 0. */
uint32_t below(uint32_t limit);
/* Returns a number in the range, both ends included. */
uint32_t between(uint32_t low, uint32_t high);
bool one_in(uint32_t times);
/* Returns any 64-bit value, but often a small one or one next to a power of two. */
uint64_t edgy(void);

/* Picks one of the arguments. All of them are evaluated. */
#define ONE_OF(...)                                                     \
	({                                                              \
		const uint64_t choices_[] = { __VA_ARGS__ };            \
		choices_[below(sizeof(choices_) / sizeof(uint64_t))]; \
	})

#endif
