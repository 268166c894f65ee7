// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Every byte that the device sees of a send request. */
#include "wqe.h"

#define WR_ID 0x8877665544332211
#define RKEY 0xd1d2d3d4
#define REMOTE 0xe1e2e3e4e5e6e7e8

/* The device takes only 24 bits of an lkey. */
static struct ibv_sge sges[] = {
	{ 0xa1a2a3a4a5a6a7a8, 0x91929394, 0xb1b2b3b4 },
	{ 0x1112131415161718, 0x21222324, 0xff323334 },
};
static const struct buffer buffers[] = {
	{ 0x91929394, 0xb2b3b4, 0xa1a2a3a4a5a6a7a8 },
	{ 0x21222324, 0x323334, 0x1112131415161718 },
};

static void check_next_wqe(struct rig *rig, struct wqe expected)
{
	struct puppet_send send;

	expected.flags = FIRST_LAST_SIGNALLED | !!(rig->nic.sq.taken & rig->nic.sq.depth);
	CHECK(puppet_take_send(&rig->nic, &send));
	uint64_t req_id = rig->nic.id64 ? WR_ID : (uint16_t)send.req_id;

	expected.req_id = req_id;
	memcpy(expected.req_id_high, (uint8_t *)&req_id + 2, sizeof(expected.req_id_high));
	for (size_t i = 0; i < sizeof(expected); i++)
		if (send.bytes[i] != ((uint8_t *)&expected)[i])
			FAIL("byte %zu of WQE %u is %#x, expected %#x", i, rig->nic.sq.taken - 1,
			     send.bytes[i], ((uint8_t *)&expected)[i]);
	nic_write(rig, puppet_send_cqe(&rig->nic, &send));
	rig_expect(rig, WR_ID);
}

static struct rig start(void)
{
	struct rig rig = rig_open();
	struct efadv_qp_init_attr efa_attr = {
		.flags = variant.wqe128 ? EFADV_QP_FLAGS_INLINE_WRITE : 0,
		.wr_flags = EFADV_WR_EX_WITH_PROCESSING_HINTS,
	};
	struct ibv_ah_attr ah_attr = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfe, 0x80 } };

	/* The first AH's number may be 0, which would hide a field that is never written. */
	rig.ah = MUST(ibv_create_ah(rig.pd, &ah_attr));
	CHECK(ah_number(rig.ah));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), &efa_attr);
	/* A provider must not rely on finding zeroes in the ring either. */
	memset(rig.nic.sq.ring, 0xee, rig.nic.sq.depth * rig.nic.sq.entry_size);
	return rig;
}

VARIANT_CASE(send_from_sges, PASSIVE SHAPES)
{
	struct rig rig = start();

	for (int count = 2; count >= 0; count--) {
		for (int with_imm = 1; with_imm >= 0; with_imm--) {
			struct ibv_send_wr wr = rig_send_wr(&rig, WR_ID, count ? sges : NULL, count);
			struct wqe expected = wqe_for_peer(&rig, with_imm ? HAS_IMM : 0, count);

			wr.opcode = with_imm ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
			wr.imm_data = htobe32(IMM);
			wr.wr.ud.remote_qpn |= 0xab0000;
			memcpy(expected.sges, buffers, count * sizeof(buffers[0]));
			CHECK_OK(rig_post(&rig, &wr));
			check_next_wqe(&rig, expected);
		}
	}
}

VARIANT_CASE(send_inline_of_every_length, PASSIVE SHAPES)
{
	struct rig rig = start();

	for (uint32_t length = rig.cap.max_inline_data + 1; length--;) {
		/* There are more pieces than the QP has SGEs. They lie apart in memory, and one is empty. */
		uint32_t head = length / 3;
		struct ibv_sge pieces[] = { sge_at(rig.mr, 1, head), { 0 },
					    sge_at(rig.mr, 203, length - head) };
		struct ibv_send_wr wr = rig_send_wr(&rig, WR_ID, pieces, 3);
		struct wqe expected = wqe_for_peer(&rig, INLINE | (length % 2 ? HAS_IMM : 0), length);

		fill_pattern(rig.memory, 512, length);
		memcpy(expected.data, rig.memory + 1, head);
		memcpy(expected.data + head, rig.memory + 203, length - head);
		wr.send_flags |= IBV_SEND_INLINE;
		wr.opcode = length % 2 ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
		wr.imm_data = htobe32(IMM);
		CHECK_OK(rig_post(&rig, &wr));
		check_next_wqe(&rig, expected);

		memcpy(expected.data, rig.memory + 1, length);
		if (!variant.extended) {
			pieces[0].length = length;
			wr.num_sge = 1;
			CHECK_OK(rig_post(&rig, &wr));
		} else {
			ibv_wr_start(rig_wr(&rig, WR_ID));
			if (length % 2)
				ibv_wr_send_imm(rig.qpx, htobe32(IMM));
			else
				ibv_wr_send(rig.qpx);
			ibv_wr_set_inline_data(rig.qpx, length ? rig.memory + 1 : NULL, length);
			/* The data was copied by the setter, and the address may come after it. */
			memset(rig.memory, 0, 512);
			rig_wr_address(&rig);
			CHECK_OK(ibv_wr_complete(rig.qpx));
		}
		check_next_wqe(&rig, expected);
	}
}

VARIANT_CASE(send_inline_from_an_empty_list, PASSIVE)
{
	struct rig rig = start();
	struct ibv_send_wr wr = rig_send_wr(&rig, WR_ID, NULL, 0);

	wr.send_flags |= IBV_SEND_INLINE;
	CHECK_OK(rig_post(&rig, &wr));
	check_next_wqe(&rig, wqe_for_peer(&rig, INLINE, 0));
}

static const uint8_t kinds[] = {
	PUPPET_OP_SEND,	      PUPPET_OP_SEND | HAS_IMM,	      PUPPET_OP_RDMA_READ,
	PUPPET_OP_RDMA_WRITE, PUPPET_OP_RDMA_WRITE | HAS_IMM,
};

static bool is_rdma(uint8_t kind)
{
	return (kind & ~HAS_IMM) != PUPPET_OP_SEND;
}

/* Starts a request of this kind, and returns the WQE that is expected before any setter. */
static struct wqe begin_wr(struct rig *rig, uint8_t kind)
{
	struct ibv_qp_ex *qpx = rig_wr(rig, WR_ID);
	struct wqe expected = wqe_for_peer(rig, kind, 0);

	if (kind == PUPPET_OP_SEND)
		ibv_wr_send(qpx);
	else if (kind == (PUPPET_OP_SEND | HAS_IMM))
		ibv_wr_send_imm(qpx, htobe32(IMM));
	else if (kind == PUPPET_OP_RDMA_READ)
		ibv_wr_rdma_read(qpx, RKEY, REMOTE);
	else if (kind == PUPPET_OP_RDMA_WRITE)
		ibv_wr_rdma_write(qpx, RKEY, REMOTE);
	else
		ibv_wr_rdma_write_imm(qpx, RKEY, REMOTE, htobe32(IMM));
	if (is_rdma(kind))
		expected.remote = (struct buffer){ 0, RKEY, REMOTE };
	/* The builder has already read wr_id, so changing it now has no effect. */
	qpx->wr_id = 0;
	return expected;
}

VARIANT_CASE(each_builder_with_each_setter_in_either_order, PASSIVE SHAPES)
{
	enum { ONE_SGE, SGE_LIST, EMPTY_LIST, NO_DATA, SETTERS };
	struct rig rig = start();

	for (unsigned int round = 0; round < 2 * SETTERS; round++) {
		unsigned int setter = round % SETTERS;
		bool address_first = round < SETTERS;
		struct wqe expected[ARRAY_SIZE(kinds)];

		ibv_wr_start(rig.qpx);
		for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
			expected[i] = begin_wr(&rig, kinds[i]);
			if (address_first)
				rig_wr_address(&rig);
			if (setter == ONE_SGE)
				ibv_wr_set_sge(rig.qpx, sges[0].lkey, sges[0].addr, sges[0].length);
			else if (setter != NO_DATA)
				ibv_wr_set_sge_list(rig.qpx, setter == SGE_LIST, sges);
			if (!address_first)
				rig_wr_address(&rig);

			if (setter != ONE_SGE && setter != SGE_LIST)
				continue;
			expected[i].length = 1;
			expected[i].sges[is_rdma(kinds[i])] = buffers[0];
			expected[i].remote.length = buffers[0].length;
		}
		CHECK_OK(ibv_wr_complete(rig.qpx));
		for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
			check_next_wqe(&rig, expected[i]);
	}
}

VARIANT_CASE(inline_write_of_every_length, PASSIVE SHAPES)
{
	if (!variant.wqe128)
		return;
	struct rig rig = start();

	for (uint32_t length = 81; length--;) {
		struct ibv_data_buf pieces[] = { { rig.memory, length / 2 },
						 { rig.memory + length / 2, length - length / 2 } };

		fill_pattern(rig.memory, 128, length);
		ibv_wr_start(rig.qpx);
		struct wqe expected = begin_wr(&rig, PUPPET_OP_RDMA_WRITE | (length % 2 ? HAS_IMM : 0));

		rig_wr_address(&rig);
		if (variant.extended)
			ibv_wr_set_inline_data_list(rig.qpx, 2, pieces);
		else
			ibv_wr_set_inline_data(rig.qpx, rig.memory, length);
		CHECK_OK(ibv_wr_complete(rig.qpx));
		expected.kind |= INLINE;
		expected.length = expected.remote.length = length;
		memcpy(expected.write_data, rig.memory, length);
		check_next_wqe(&rig, expected);
	}
}

VARIANT_CASE(processing_hints, PASSIVE SHAPES)
{
	const uint32_t burst = EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE;
	struct rig rig = start();
	struct efadv_qp *efa_qp = efadv_qp_from_ibv_qp_ex(rig.qpx);
	struct wqe expected[4];

	ibv_wr_start(rig.qpx);
	expected[0] = begin_wr(&rig, PUPPET_OP_SEND);
	efadv_wr_set_processing_hints(efa_qp, burst);
	rig_wr_address(&rig);
	expected[1] = begin_wr(&rig, PUPPET_OP_SEND);
	rig_wr_address(&rig);
	expected[2] = begin_wr(&rig, PUPPET_OP_RDMA_WRITE);
	rig_wr_address(&rig);
	efadv_wr_set_processing_hints(efa_qp, UINT32_MAX);
	expected[3] = begin_wr(&rig, PUPPET_OP_RDMA_READ);
	rig_wr_address(&rig);
	efadv_wr_set_processing_hints(efa_qp, burst);
	efadv_wr_set_processing_hints(efa_qp, ~burst);
	CHECK_OK(ibv_wr_complete(rig.qpx));

	expected[0].hints = expected[2].hints = 1;
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
		check_next_wqe(&rig, expected[i]);
}
