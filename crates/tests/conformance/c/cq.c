// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Creating, querying and destroying completion queues. */
#include "rig.h"

static struct efadv_cq_attr query_cq(struct ibv_cq *cq)
{
	struct efadv_cq_attr attr;

	memset(&attr, 0xff, sizeof(attr));
	CHECK_OK(efadv_query_cq(cq, &attr, sizeof(attr)));
	CHECK_EQ(attr.comp_mask, 0);
	CHECK_EQ(attr.entry_size, 32);
	return attr;
}

static struct ibv_cq_ex *try_efa_cq(struct ibv_context *context, uint64_t wc_flags)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 8 };
	struct efadv_cq_init_attr efa_attr = { .wc_flags = wc_flags };

	return efadv_create_cq(context, &attr, &efa_attr, sizeof(efa_attr));
}

CASE(depth_is_rounded_up_to_a_power_of_two, SHAPES)
{
	const int most = setting("max_cq_depth");
	const int depths[][2] = { { 1, 1 }, { 3, 4 }, { 64, 64 }, { 65, 128 }, { most, most } };
	struct ibv_context *context = open_device();

	for (size_t i = 0; i < ARRAY_SIZE(depths); i++) {
		struct ibv_cq *cq = MUST(ibv_create_cq(context, depths[i][0], &context, NULL, 0));
		struct efadv_cq_attr attr = query_cq(cq);

		CHECK(cq->context == context && cq->cq_context == &context && !cq->channel);
		CHECK_EQ(cq->cqe, depths[i][1]);
		CHECK_EQ(attr.num_entries, depths[i][1]);
		CHECK(all_bytes_are(attr.buffer, 32 * attr.num_entries * setting("sub_cqs"), 0));
		CHECK_OK(ibv_destroy_cq(cq));
	}
}

CASE(extended_creation_writes_the_depth_back)
{
	struct ibv_context *context = open_device();
	struct ibv_cq_init_attr_ex attr = { .cqe = 5, .cq_context = &attr };
	struct ibv_cq_ex *cq = MUST(ibv_create_cq_ex(context, &attr));

	CHECK_EQ(cq->cqe, 8);
	CHECK_EQ(attr.cqe, 8);
	CHECK(cq->context == context && cq->cq_context == &attr);
}

CASE(bad_sizes_and_vectors, "max_cq=1")
{
	struct ibv_context *context = open_device();
	int vectors = context->num_comp_vectors;

	CHECK_NULL(ibv_create_cq(context, setting("max_cq_depth") + 1, NULL, NULL, 0), EINVAL);
	CHECK_NULL(ibv_create_cq(context, INT32_MAX, NULL, NULL, 0), EINVAL);
	CHECK_NULL(ibv_create_cq(context, 8, NULL, NULL, vectors), EINVAL);
	struct ibv_cq *cq = MUST(ibv_create_cq(context, 8, NULL, NULL, vectors - 1));

	CHECK_NULL(ibv_create_cq(context, 8, NULL, NULL, 0), ENOMEM);
	CHECK_OK(ibv_destroy_cq(cq));
	MUST(ibv_create_cq(context, 8, NULL, NULL, 0));
}

#define CREATE_CQ(context, ...) \
	ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 8, __VA_ARGS__ })

CASE(unknown_masks_and_flags_are_not_supported)
{
	const uint32_t known_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
	struct ibv_context *context = open_device();

	for (uint64_t bit = 1; bit; bit <<= 1) {
		if (!(bit & IBV_WC_STANDARD_FLAGS))
			CHECK_NULL(CREATE_CQ(context, .wc_flags = bit), EOPNOTSUPP);
		if (!(bit & (EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED)))
			CHECK_NULL(try_efa_cq(context, bit), EOPNOTSUPP);
	}
	for (uint32_t bit = 1; bit; bit <<= 1) {
		if (!(bit & known_mask))
			CHECK_NULL(CREATE_CQ(context, .comp_mask = bit), EOPNOTSUPP);
		if (bit != IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
			CHECK_NULL(CREATE_CQ(context, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = bit),
				   EOPNOTSUPP);
	}
}

CASE(the_parent_domain_must_be_one)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));

	CHECK_NULL(CREATE_CQ(context, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = pd), EINVAL);
	/* Without its mask bit the field may hold anything. */
	MUST(CREATE_CQ(context, .parent_domain = (void *)1));
}

CASE(efadv_creation_refuses_a_comp_mask)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 8 };
	struct efadv_cq_init_attr efa_attr = { .comp_mask = 1 };

	CHECK_NULL(efadv_create_cq(open_device(), &attr, &efa_attr, sizeof(efa_attr)), EINVAL);
}

CASE(efa_readers_need_their_capability, "cq_sgid=true,false unsolicited_write_recv=true,false")
{
	struct ibv_context *context = open_device();

	if (setting("cq_sgid"))
		MUST(try_efa_cq(context, EFADV_WC_EX_WITH_SGID));
	else
		CHECK_NULL(try_efa_cq(context, EFADV_WC_EX_WITH_SGID), EOPNOTSUPP);
	if (setting("unsolicited_write_recv"))
		MUST(try_efa_cq(context, EFADV_WC_EX_WITH_IS_UNSOLICITED));
	else
		CHECK_NULL(try_efa_cq(context, EFADV_WC_EX_WITH_IS_UNSOLICITED), EOPNOTSUPP);
}

CASE(readers_that_were_not_requested_are_null)
{
	struct ibv_context *context = open_device();

	for (uint64_t flags = 0; flags <= IBV_WC_STANDARD_FLAGS; flags = flags ? flags << 1 : 1) {
		struct ibv_cq_ex *cq = MUST(CREATE_CQ(context, .wc_flags = flags));

		CHECK(cq->read_opcode && cq->read_vendor_err && cq->read_wc_flags);
		CHECK_EQ(!!cq->read_byte_len, flags == IBV_WC_EX_WITH_BYTE_LEN);
		CHECK_EQ(!!cq->read_imm_data, flags == IBV_WC_EX_WITH_IMM);
		CHECK_EQ(!!cq->read_qp_num, flags == IBV_WC_EX_WITH_QP_NUM);
		CHECK_EQ(!!cq->read_src_qp, flags == IBV_WC_EX_WITH_SRC_QP);
		CHECK_EQ(!!cq->read_slid, flags == IBV_WC_EX_WITH_SLID);
		CHECK_EQ(!!cq->read_sl, flags == IBV_WC_EX_WITH_SL);
		CHECK_EQ(!!cq->read_dlid_path_bits, flags == IBV_WC_EX_WITH_DLID_PATH_BITS);
		CHECK(!cq->read_completion_ts && !cq->read_cvlan && !cq->read_flow_tag);
	}
	for (uint64_t flags = 0; flags < 4; flags++) {
		struct efadv_cq *cq = efadv_cq_from_ibv_cq_ex(MUST(try_efa_cq(context, flags)));

		CHECK_EQ(cq->comp_mask, 0);
		CHECK_EQ(!!cq->wc_read_sgid, !!(flags & EFADV_WC_EX_WITH_SGID));
		CHECK_EQ(!!cq->wc_is_unsolicited, !!(flags & EFADV_WC_EX_WITH_IS_UNSOLICITED));
	}
}

CASE(a_cq_in_use_is_busy_and_stays_usable, PASSIVE)
{
	struct rig rig = rig_start(8);

	CHECK_EQ(ibv_destroy_cq(rig.cq), EBUSY);
	rig_check_send_room(&rig, 0);
	rig_close(&rig);
}

enum { DMABUF_BYTES = 65536 };

#if RDMA_CORE_RELEASE >= 59
VARIANT_CASE(a_ring_in_a_dmabuf_carries_completions, SHAPES)
{
	struct rig rig = rig_open();
	struct dmabuf buffer = make_dmabuf(2 * DMABUF_BYTES);
	uint8_t *ring = buffer.memory + DMABUF_BYTES;

	rig_replace_cq(&rig, MUST(try_dmabuf_cq(rig.context, 4, buffer.fd, DMABUF_BYTES, DMABUF_BYTES,
						ring)));
	struct efadv_cq_attr attr = query_cq(rig.cq);

	CHECK(attr.buffer == ring && !attr.doorbell);
	CHECK_EQ(attr.num_entries, 4);
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	for (uint64_t wr_id = 0; wr_id < 5; wr_id++) {
		CHECK_OK(rig_recv(&rig, wr_id));
		CHECK_OK(rig_send(&rig, wr_id));
		rig_expect(&rig, wr_id);
		rig_expect(&rig, wr_id);
	}
	rig_close(&rig);
	/* The memory belongs to the caller, so destroying the CQ must not unmap it. */
	CHECK(all_bytes_are(buffer.memory, DMABUF_BYTES, 0));
	CHECK(!all_bytes_are(ring, DMABUF_BYTES, 0));
}

CASE(a_dmabuf_ring_needs_no_cpu_mapping)
{
	struct rig rig = rig_open();
	struct dmabuf buffer = make_dmabuf(DMABUF_BYTES);

	rig_replace_cq(&rig, MUST(try_dmabuf_cq(rig.context, 8, buffer.fd, 0, DMABUF_BYTES, NULL)));
	struct efadv_cq_attr attr = query_cq(rig.cq);

	CHECK(!attr.buffer && !attr.doorbell);
	CHECK_EQ(attr.num_entries, 8);
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 1));
	WAIT_UNTIL(__atomic_load_n(&buffer.memory[32 + 3], __ATOMIC_ACQUIRE) & 1);
	rig_reset_qp(&rig);
	rig_close(&rig);
}

CASE(bad_dmabuf_rings)
{
	struct ibv_context *context = open_device();
	struct dmabuf buffer = make_dmabuf(DMABUF_BYTES);
	const int depth = DMABUF_BYTES / 32;

	CHECK_NULL(try_dmabuf_cq(context, depth, -1, 0, DMABUF_BYTES, buffer.memory), EINVAL);
	CHECK_NULL(try_dmabuf_cq(context, depth, 999, 0, DMABUF_BYTES, buffer.memory), EBADF);
	CHECK_NULL(try_dmabuf_cq(context, depth + 1, buffer.fd, 0, DMABUF_BYTES, buffer.memory), EINVAL);
	MUST(try_dmabuf_cq(context, depth, buffer.fd, 0, DMABUF_BYTES, buffer.memory));
}

CASE(a_misaligned_view_of_a_dmabuf_ring_is_not_read, "stock=wrong")
{
	struct ibv_context *context = open_device();
	struct dmabuf buffer = make_dmabuf(DMABUF_BYTES);
	struct ibv_cq_ex *cq = MUST(try_dmabuf_cq(context, 8, buffer.fd, 0, DMABUF_BYTES, buffer.memory + 4));
	struct efadv_cq_attr attr;

	CHECK_OK(efadv_query_cq(ibv_cq_ex_to_cq(cq), &attr, sizeof(attr)));
	CHECK(attr.buffer == buffer.memory + 4);
	trigger_fault();
	CHECK_EQ(start_poll(cq), EOPNOTSUPP);
}
#else
CASE(this_release_cannot_carry_a_dmabuf_ring)
{
	struct ibv_context *context = open_device();
	struct dmabuf buffer = make_dmabuf(DMABUF_BYTES);

	CHECK(!(efa_caps(context) & EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF));
	CHECK_NULL(try_dmabuf_cq(context, 8, buffer.fd, 0, DMABUF_BYTES, buffer.memory), EOPNOTSUPP);
}
#endif
