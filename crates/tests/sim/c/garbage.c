/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Arbitrary bytes in rings and commands must not crash the device or reach unregistered memory. */
#include "support.h"
#include "tap.h"

#define GUARD 4096
#define OPEN 256

static uint32_t below(uint32_t limit)
{
	return random() % limit;
}

static void corrupt(void *bytes, size_t length)
{
	for (int flips = below(4); flips > 0; flips--)
		((uint8_t *)bytes)[below(length)] ^= below(2) ? 1u << below(8) : below(256);
}

/* Valid requests near the edges of a small region, each with a few bytes changed. */
CASE(in_the_rings, "response_timeout_us=0 => violation")
{
	struct rig a = END(.inline_size = 80);
	struct ibv_mr *whole = a.mr;
	struct rings rings = rings_of(&a);
	uint8_t *open = a.memory + GUARD;

	a.mr = MUST(ibv_reg_mr(a.pd, open, OPEN, ACCESS_ALL));
	CHECK_OK(ibv_dereg_mr(whole));
	memset(a.memory, 0xa5, 2 * GUARD + OPEN);
	memset(open, 0, OPEN);
	for (int round = 0; round < 3000; round++) {
		uint32_t wqe[32] = { 0 }, length = below(OPEN), operation = below(3);
		uint64_t places[3];

		for (int i = 0; i < 3; i++)
			places[i] = (uintptr_t)open - 32 + below(OPEN);
		plain_wqe(&a, (uint8_t *)wqe);
		wqe[0] |= operation << 16 | below(2) << 20 | (below(4) == 0) << 21;
		wqe[1] |= 1 << 16;
		for (int i = 0; i < 2; i++) {
			uint32_t buffer[4] = { length, a.mr->lkey, places[i], places[i] >> 32 };

			memcpy(&wqe[8 + 4 * i], buffer, sizeof(buffer));
		}
		uint32_t descriptor[4] = { places[2], places[2] >> 32, below(OPEN) << 16,
					   a.mr->lkey | 3u << 30 };

		corrupt(wqe, 64);
		if (!below(4))
			corrupt(descriptor, sizeof(descriptor));
		memcpy(rings.rq.buffer, descriptor, sizeof(descriptor));
		memcpy(rings.sq.buffer, wqe, sizeof(wqe));
		ring(rings.rq.doorbell, below(16) ? 1 : random());
		ring(rings.sq.doorbell, below(16) ? 1 : random());
		CHECK_OK(move_qp(a.qp, IBV_QPS_RESET));
		ready_qp(a.qp);
	}
	CHECK(all_bytes_are(a.memory, GUARD, 0xa5) && all_bytes_are(open + OPEN, GUARD, 0xa5));
	/* Nor was anything read from outside: a run of guard bytes would show. */
	CHECK(!memmem(open, OPEN, a.memory, 4));
}

static int refused, accepted;

static void send_corrupted(const command_t *header)
{
	static uint64_t copy[512], buffers[32][8192];
	struct ib_uverbs_ioctl_hdr *changed = memcpy(copy, header, header->length);

	for (int i = 0; i < header->num_attrs; i++) {
		struct ib_uverbs_attr *attribute = &changed->attrs[i];
		/* The device may write through an address, so each one leads to a scratch buffer. */
		bool is_address = attribute->len && attribute->data >> 32;

		if (is_address && attribute->len > 8)
			memcpy(buffers[i], (void *)(uintptr_t)attribute->data, attribute->len);
		if (is_address)
			attribute->data = below(32) ? (uintptr_t)buffers[i] : below(4096);
		if (!below(4))
			corrupt(is_address ? (void *)buffers[i] : &attribute->data,
				is_address ? attribute->len : 2);
		if (!below(32))
			corrupt(attribute, 8);
	}
	if (!below(8))
		corrupt(changed, sizeof(*changed));
	int error = tap_forward(changed);

	/* Nothing but a dead device answers EIO. */
	CHECK(error != EIO);
	refused += error != 0;
	accepted += error == 0;
}

/* Follows each command that succeeds with many corrupted copies of itself. */
static int repeat_corrupted(command_t *command)
{
	int error = tap_forward(command);

	for (int i = 0; !error && i < 200; i++)
		send_corrupted(command);
	return error;
}

CASE(in_commands, "max_qp=4096 max_cq=4096 max_pd=4096")
{
	struct rig a = END();
	struct ibv_qp_init_attr_ex attr = qp_attr(a.pd, a.cq, 16, OPS_ALL);
	struct ibv_device_attr_ex device;
	struct ibv_gid_entry gids[2];

	tap.command = repeat_corrupted;
	CHECK_OK(ibv_query_device_ex(a.context, NULL, &device));
	CHECK_EQ(ibv_query_gid_table(a.context, gids, 2, 0), 1);
	MUST(ibv_alloc_pd(a.context));
	MUST(ibv_reg_mr(a.pd, a.memory, 4096, ACCESS_ALL));
	MUST(ibv_create_cq(a.context, 16, NULL, NULL, 0));
	make_ah(a.pd);
	CHECK_OK(move_qp(MUST(try_qp(&attr)), IBV_QPS_INIT));
	tap.command = NULL;
	CHECK(accepted > 100 && refused > 100);

	struct rig b = END();

	rdma(&b, &b, IBV_WR_RDMA_READ, 8);
	EXPECT(&b, OK);
}
