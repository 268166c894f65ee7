// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Finding, opening and querying the device. */
#include "spy.h"

CASE(each_part_is_matched, "part_id=0xefa0,0xefa1,0xefa2,0xefa3,0xefa4 netlink=false")
{
	struct ibv_device_attr attr;

	CHECK_OK(ibv_query_device(open_device(), &attr));
	CHECK_EQ(attr.vendor_id, 0x1d0f);
	CHECK_EQ(attr.vendor_part_id, setting("part_id"));
}

CASE(other_pci_ids_are_not_matched, "part_id=0xef9f,0xefa5 netlink=false")
{
	int count;

	ibv_free_device_list(MUST(ibv_get_device_list(&count)));
	check_provider();
	CHECK_EQ(count, 0);
}

CASE(the_driver_id_matches_any_part, "part_id=0xefa5 netlink=true")
{
	struct ibv_device_attr attr;

	CHECK_OK(ibv_query_device(open_device(), &attr));
	CHECK_EQ(attr.vendor_part_id, 0xefa5);
}

CASE(contexts_are_independent)
{
	struct rig first, second;

	rig_pair(&first, &second, 8);
	CHECK(first.context->cmd_fd != second.context->cmd_fd);
	rig_close(&first);
	second.peer = second.qp->qp_num;
	CHECK_OK(rig_recv(&second, 1));
	CHECK_OK(rig_send(&second, 1));
	rig_expect(&second, 1);
	rig_expect(&second, 1);
	rig_close(&second);
}

CASE(query_reports_the_limits, "max_qp=100 max_cq=50 max_pd=40 max_ah=30 max_mr=20")
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr_ex attr;
	struct ibv_device_attr plain;

	CHECK_OK(ibv_query_device_ex(context, NULL, &attr));
	CHECK_EQ(attr.orig_attr.max_qp, 100);
	CHECK_EQ(attr.orig_attr.max_cq, 50);
	CHECK_EQ(attr.orig_attr.max_pd, 40);
	CHECK_EQ(attr.orig_attr.max_ah, 30);
	CHECK_EQ(attr.orig_attr.max_mr, 20);
	CHECK_EQ(attr.orig_attr.max_cqe, setting("max_cq_depth"));
	CHECK_EQ(attr.orig_attr.max_sge_rd, 1);
	CHECK_EQ(attr.orig_attr.phys_port_cnt, 1);
	CHECK_EQ(attr.orig_attr.node_guid, ibv_get_device_guid(context->device));

	CHECK_OK(ibv_query_device(context, &plain));
	CHECK_EQ(plain.max_qp, 100);
	CHECK_EQ(plain.max_qp_wr, attr.orig_attr.max_qp_wr);
	CHECK(!strcmp(plain.fw_ver, attr.orig_attr.fw_ver));
}

static void reply_with_firmware(void *version)
{
	memcpy(command_bytes(UVERBS_ATTR_CORE_OUT), version, 8);
}

CASE(query_spells_the_firmware_version)
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr attr;

	after_next_command(reply_with_firmware, (uint8_t[]){ 0, 30, 255, 4, 5, 6, 7, 8 });
	CHECK_OK(ibv_query_device(context, &attr));
	CHECK(!strcmp(attr.fw_ver, "0.30.255.4"));
}

CASE(query_limits_the_depth_to_the_send_ring, "max_llq_size=16384,262144,1048576")
{
	uint64_t ring_depth = setting("max_llq_size") / 64, depth = setting("max_sq_depth");
	struct ibv_device_attr attr;

	CHECK_OK(ibv_query_device(open_device(), &attr));
	CHECK_EQ(attr.max_qp_wr, ring_depth < depth ? ring_depth : depth);
}

CASE(query_refuses_unknown_input)
{
	struct ibv_query_device_ex_input input = { .comp_mask = 1 };
	struct ibv_device_attr_ex attr;

	CHECK_EQ(ibv_query_device_ex(open_device(), &input, &attr), EINVAL);
}

CASE(efadv_query_reports_the_limits)
{
	struct efadv_device_attr attr;

	memset(&attr, 0xff, sizeof(attr));
	CHECK_OK(efadv_query_device(open_device(), &attr, sizeof(attr)));
	CHECK_EQ(attr.comp_mask, 0);
	CHECK_EQ(attr.max_sq_wr, setting("max_sq_depth"));
	CHECK_EQ(attr.max_rq_wr, setting("max_rq_depth"));
	CHECK_EQ(attr.max_sq_sge, 2);
	CHECK_EQ(attr.max_rq_sge, 3);
	CHECK_EQ(attr.inline_buf_size, 32);
	CHECK_EQ(attr.inline_buf_size_ex, 80);
	CHECK_EQ(attr.max_rdma_size, setting("max_rdma_size"));
}

CASE(a_device_without_wide_wqes_has_one_inline_size, "inline_size_ex=0")
{
	struct efadv_device_attr attr;

	CHECK_OK(efadv_query_device(open_device(), &attr, sizeof(attr)));
	CHECK_EQ(attr.inline_buf_size, 32);
	CHECK_EQ(attr.inline_buf_size_ex, 32);
}

CASE(a_kernel_without_query_udata_gives_no_efa_limits, "query_device_udata=false")
{
	struct ibv_context *context = open_device();
	struct efadv_device_attr efa_attr;
	struct ibv_device_attr attr;

	CHECK_OK(ibv_query_device(context, &attr));
	CHECK_EQ(attr.max_cqe, setting("max_cq_depth"));
	CHECK_OK(efadv_query_device(context, &efa_attr, sizeof(efa_attr)));
	CHECK_EQ(efa_attr.max_sq_wr, 0);
	CHECK_EQ(efa_attr.device_caps, 0);
	CHECK_EQ(efa_attr.inline_buf_size, 32);
}

static void check_caps_without(uint32_t absent)
{
	uint32_t carried = EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RNR_RETRY |
			   EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID | EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE |
			   EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;

	if (RDMA_CORE_RELEASE >= 59)
		carried |= EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF;
	if (RDMA_CORE_RELEASE >= 65)
		carried |= EFADV_DEVICE_ATTR_CAPS_COMP_CNTR;
	CHECK_EQ(efa_caps(open_device()), carried & ~absent);
}

CASE(caps_are_all_that_the_release_can_carry)
{
	check_caps_without(0);
}

#define CAP_CASE(key, bit)                                        \
	CASE(caps_without_##key, #key "=false")                   \
	{                                                         \
		check_caps_without(EFADV_DEVICE_ATTR_CAPS_##bit); \
	}

CAP_CASE(rdma_read, RDMA_READ)
CAP_CASE(rdma_write, RDMA_WRITE)
CAP_CASE(rnr_retry, RNR_RETRY)
CAP_CASE(cq_sgid, CQ_WITH_SGID)
CAP_CASE(unsolicited_write_recv, UNSOLICITED_WRITE_RECV)
CAP_CASE(cq_external_memory, CQ_WITH_EXT_MEM_DMABUF)
CAP_CASE(counters, COMP_CNTR)

CASE(query_port)
{
	struct ibv_context *context = open_device();
	struct ibv_port_attr attr;

	CHECK_OK(ibv_query_port(context, 1, &attr));
	CHECK_EQ(attr.state, IBV_PORT_ACTIVE);
	CHECK_EQ(attr.active_mtu, IBV_MTU_4096);
	CHECK_EQ(attr.max_msg_sz, setting("max_message_size"));
	CHECK_EQ(attr.gid_tbl_len, 1);
	CHECK_EQ(attr.lmc, 1);
	CHECK_EQ(attr.link_layer, IBV_LINK_LAYER_UNSPECIFIED);
	CHECK_EQ(ibv_query_port(context, 2, &attr), EINVAL);
}

#if RDMA_CORE_RELEASE >= 62
CASE(query_port_speed, "link_gbps=400")
{
	struct ibv_context *context = open_device();
	uint64_t speed;

	CHECK_OK(ibv_query_port_speed(context, 1, &speed));
	CHECK_EQ(speed, 4000); /* in units of 100 Mb/s */
	CHECK_EQ(ibv_query_port_speed(context, 2, &speed), EINVAL);
}
#endif

CASE(data_in_order, "data_polling_128=true,false")
{
	struct rig rig = rig_start(8);

	CHECK_EQ(ibv_query_qp_data_in_order(rig.qp, IBV_WR_SEND, 0), 0);
	CHECK_EQ(ibv_query_qp_data_in_order(rig.qp, IBV_WR_RDMA_WRITE, 0), 0);
#if RDMA_CORE_RELEASE >= 46
	int caps = ibv_query_qp_data_in_order(rig.qp, IBV_WR_RDMA_WRITE, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);

#ifdef __x86_64__
	CHECK_EQ(caps, setting("data_polling_128") ? IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES : 0);
#else
	/* On other processors libibverbs answers by itself, without asking the provider. */
	CHECK_EQ(caps, 0);
#endif
#endif
}

#define SQ_DEPTH(context, ...)                                                        \
	efadv_get_max_sq_depth(context, &(struct efadv_sq_depth_attr){ __VA_ARGS__ }, \
			       sizeof(struct efadv_sq_depth_attr))
#define RQ_DEPTH(context, ...)                                                        \
	efadv_get_max_rq_depth(context, &(struct efadv_rq_depth_attr){ __VA_ARGS__ }, \
			       sizeof(struct efadv_rq_depth_attr))

CASE(max_sq_depth, "max_llq_size=65536,131008")
{
	struct ibv_context *context = open_device();

	CHECK_EQ(SQ_DEPTH(context, 0), 1024);
	CHECK_EQ(SQ_DEPTH(context, .max_send_sge = 2, .max_rdma_sge = 1, .max_inline_data = 32), 1024);
	CHECK_EQ(SQ_DEPTH(context, .max_inline_data = 33), 512);
	CHECK_EQ(SQ_DEPTH(context, .max_inline_data = 80), 512);
	CHECK_EQ(SQ_DEPTH(context, .flags = EFADV_SQ_DEPTH_ATTR_INLINE_WRITE), 512);
	CHECK_EQ(SQ_DEPTH(context, .flags = 2), 1024);

	CHECK_EQ(SQ_DEPTH(context, .max_send_sge = 3), -EINVAL);
	CHECK_EQ(SQ_DEPTH(context, .max_rdma_sge = 2), -EINVAL);
	CHECK_EQ(SQ_DEPTH(context, .max_inline_data = 81), -EINVAL);
	CHECK_EQ(SQ_DEPTH(context, .comp_mask = 1), -EINVAL);
}

CASE(max_rq_depth)
{
	struct ibv_context *context = open_device();

	for (uint32_t sges = 1; sges <= 3; sges++)
		CHECK_EQ(RQ_DEPTH(context, .max_recv_sge = sges), setting("max_rq_depth") / sges);
	CHECK_EQ(RQ_DEPTH(context, .max_recv_sge = 4), -EINVAL);
	CHECK_EQ(RQ_DEPTH(context, .comp_mask = 1, .max_recv_sge = 1), -EINVAL);
}

CASE(verbs_that_efa_lacks_are_not_supported)
{
	struct rig rig = rig_start(8);
	struct ibv_srq_init_attr srq_attr = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_alloc_dm_attr dm_attr = { .length = 64 };

	CHECK_NULL(ibv_create_srq(rig.pd, &srq_attr), EOPNOTSUPP);
	CHECK_NULL(ibv_alloc_mw(rig.pd, IBV_MW_TYPE_1), EOPNOTSUPP);
	CHECK_NULL(ibv_alloc_dm(rig.context, &dm_attr), EOPNOTSUPP);
	CHECK_NULL(ibv_alloc_null_mr(rig.pd), EOPNOTSUPP);
	CHECK_EQ(ibv_resize_cq(rig.cq, 256), EOPNOTSUPP);
	CHECK_EQ(ibv_attach_mcast(rig.qp, &(union ibv_gid){ .raw = { 0xff } }, 0), EOPNOTSUPP);
	rig_close(&rig);
}

CASE(efadv_calls_refuse_another_vendors_device)
{
	/* Zeroes where libibverbs records the device's driver. */
	static union {
		struct ibv_device device;
		uint8_t private_part[1024];
	} other;
	struct verbs_context extended = {
		.sz = sizeof(extended),
		.context = { .device = &other.device, .abi_compat = __VERBS_ABI_IS_EXTENDED },
	};
	struct ibv_context *context = &extended.context;
	struct ibv_pd pd = { .context = context };
	struct ibv_qp_init_attr_ex qp = qp_attr(&pd, NULL, 8, 0);
	uint64_t zeroes[16] = { 0 };
	void *attr = zeroes;

	MUST(ibv_get_device_list(NULL));
	check_provider();
	CHECK_EQ(efadv_query_device(context, attr, 32), EOPNOTSUPP);
	CHECK_EQ(SQ_DEPTH(context, 0), -EOPNOTSUPP);
	CHECK_EQ(RQ_DEPTH(context, .max_recv_sge = 1), -EOPNOTSUPP);
	CHECK_EQ(efadv_query_ah(&(struct ibv_ah){ .context = context }, attr, 16), EOPNOTSUPP);
	CHECK_EQ(efadv_query_mr(&(struct ibv_mr){ .context = context }, attr, 16), EOPNOTSUPP);
	CHECK_EQ(efadv_query_cq(&(struct ibv_cq){ .context = context }, attr, 32), EOPNOTSUPP);
	CHECK_EQ(efadv_query_qp_wqs(&(struct ibv_qp){ .context = context }, attr, attr, 40),
		 EOPNOTSUPP);
	CHECK_NULL(efadv_create_cq(context, &(struct ibv_cq_init_attr_ex){ .cqe = 8 }, attr, 56),
		   EOPNOTSUPP);
	CHECK_NULL(efadv_create_qp_ex(context, &qp, attr, 24), EOPNOTSUPP);
	CHECK_NULL(efadv_create_driver_qp(&pd, (struct ibv_qp_init_attr *)&qp, 0), EOPNOTSUPP);
	CHECK_NULL(efadv_create_comp_cntr(context, attr, attr, 80), EOPNOTSUPP);
	CHECK(all_bytes_are(zeroes, sizeof(zeroes), 0));
}
