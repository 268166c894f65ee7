/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Receive i is taken to hold message i. SRD delivers in any order. */
#include "../c/support.h"

enum { COUNT = 8 };

/* Sends the numbers from 0, and returns what the receives hold. */
static uint32_t *exchange(void)
{
	struct rig a = END(), b = END();

	for (uint32_t i = 0; i < COUNT; i++) {
		((uint32_t *)a.memory)[i] = i;
		CHECK_OK(post_recv(b.qp, i, sge_at(b.mr, 4 * i, 4)));
	}
	for (int i = 0; i < COUNT; i++)
		CHECK_OK(post_send(a.qp, i, sge_at(a.mr, 4 * i, 4), a.ah, b.qp->qp_num));
	for (int i = 0; i < COUNT; i++)
		EXPECT(&b, OK);
	return (uint32_t *)b.memory;
}

CASE(mistake, "received[i]")
{
	uint32_t *received = exchange();

	for (int i = 0; i < COUNT; i++)
		CHECK_EQ(received[i], i);
}

/* Each message says where it belongs. */
CASE(twin)
{
	uint32_t *received = exchange(), seen = 0;

	for (int i = 0; i < COUNT; i++)
		seen |= 1u << received[i];
	CHECK_EQ(seen, (1u << COUNT) - 1);
}
