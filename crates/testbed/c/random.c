// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "random.h"

static _Thread_local uint64_t state;

void seed_random(uint64_t seed)
{
	state = seed;
	/* Neighbouring seeds must not give overlapping streams. */
	state = random64();
}

uint64_t random64(void)
{
	uint64_t mixed = state += 0x9e3779b97f4a7c15;

	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
	return mixed ^ mixed >> 31;
}

void random_bytes(void *buffer, size_t length)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)buffer)[i] = random64();
}

uint32_t below(uint32_t limit)
{
	return (random64() >> 32) * limit >> 32;
}

uint32_t between(uint32_t low, uint32_t high)
{
	return low + below(high - low + 1);
}

bool one_in(uint32_t times)
{
	return below(times) == 0;
}

uint64_t edgy(void)
{
	switch (below(4)) {
	case 0:
		return below(300);
	case 1:
		return (UINT64_C(1) << below(64)) + below(4) - 2;
	default:
		return random64();
	}
}
