// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

/* Refused calls that create, change and destroy objects. The limits are those of the profile `full`. */
#include "log.h"

/* Creating a QP that differs from a good one in `field` is refused with this explanation. */
#define QP_REFUSED(field, value, error, text)                                             \
	do {                                                                              \
		struct ibv_qp_init_attr_ex attr = qp_attr(rig.pd, rig.cq, 16, OPS_SEND); \
		attr.field = value;                                                       \
		CHECK_NULL(try_qp(&attr), error);                                         \
		LOGGED("efadv_create_qp_ex: " text);                                      \
	} while (0)

CASE(qp_limits)
{
	struct rig rig = make_rig();

	QP_REFUSED(cap.max_send_wr, 8192, EINVAL, "max_send_wr: asked 8192, the device allows 4096" INVALID);
	/* Each of the two SGEs takes a descriptor. */
	QP_REFUSED(cap.max_recv_wr, 16385, EINVAL, "max_recv_wr: asked 16385, the device allows 16384" INVALID);
	QP_REFUSED(cap.max_send_sge, 3, EINVAL, "max_send_sge: asked 3, the device allows 2" INVALID);
	QP_REFUSED(cap.max_recv_sge, 4, EINVAL, "max_recv_sge: asked 4, the device allows 3" INVALID);
	QP_REFUSED(cap.max_inline_data, 81, EINVAL, "max_inline_data: asked 81, the device allows 80" INVALID);
	QP_REFUSED(send_ops_flags, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, EOPNOTSUPP,
		   "send_ops_flags: IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP is not supported by this device" UNSUPPORTED);

	struct ibv_qp_init_attr rc = { .send_cq = rig.cq, .recv_cq = rig.cq, .qp_type = IBV_QPT_RC };

	CHECK_NULL(ibv_create_qp(rig.pd, &rc), EOPNOTSUPP);
	LOGGED("ibv_create_qp: qp_type must be IBV_QPT_UD; for SRD use efadv_create_qp_ex (got 2)" UNSUPPORTED);
}

CASE(qp_transition)
{
	struct rig rig = make_rig();

	CHECK_EQ(move_qp(rig.qp, IBV_QPS_RTR), EINVAL);
	LOGGED("ibv_modify_qp: going from RTS to RTR is not allowed" INVALID);
}

CASE(cq)
{
	struct rig rig = make_rig();
	struct ibv_cq_init_attr_ex attr = { .cqe = 8, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };

	CHECK_NULL(ibv_create_cq(rig.context, 32769, NULL, NULL, 0), EINVAL);
	LOGGED("ibv_create_cq: cqe: asked 32769, the device allows 32768" INVALID);
	CHECK_NULL(ibv_create_cq(rig.context, 8, NULL, NULL, 32), EINVAL);
	LOGGED("ibv_create_cq: comp_vector: asked 32, the device allows 31" INVALID);
	CHECK_NULL(ibv_create_cq_ex(rig.context, &attr), EOPNOTSUPP);
	LOGGED("ibv_create_cq_ex: wc_flags: IBV_WC_EX_WITH_COMPLETION_TIMESTAMP is not supported by this device" UNSUPPORTED);
	CHECK_EQ(ibv_req_notify_cq(rig.cq, 1), EOPNOTSUPP);
	LOGGED("ibv_req_notify_cq: solicited_only: EFA has no solicited events" UNSUPPORTED);
}

CASE(memory)
{
	struct rig rig = make_rig();
	void *memory = rig.mr->addr;

	CHECK_NULL(ibv_reg_mr(rig.pd, memory, 64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
	LOGGED("ibv_reg_mr: access: IBV_ACCESS_REMOTE_ATOMIC is not supported by this device" UNSUPPORTED);
	CHECK_NULL(ibv_reg_mr(rig.pd, memory, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	LOGGED("ibv_reg_mr: access: IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE" INVALID);
	CHECK_NULL(ibv_reg_mr(rig.pd, memory, 0, 0), EINVAL);
	LOGGED("ibv_reg_mr: length must not be 0" INVALID);
}

CASE(queries)
{
	struct rig rig = make_rig();
	struct efadv_device_attr device;
	struct efadv_sq_depth_attr depth = { .max_inline_data = 200 };

	CHECK_EQ(efadv_query_device(rig.context, &device, 8), EINVAL);
	LOGGED("efadv_query_device: inlen: 8 bytes given, at least 24 needed" INVALID);
	CHECK_EQ(efadv_get_max_sq_depth(rig.context, &depth, sizeof(depth)), -EINVAL);
	LOGGED("efadv_get_max_sq_depth: max_inline_data: asked 200, the device allows 80" INVALID);
}

CASE(busy)
{
	struct rig rig = make_rig();

	CHECK_EQ(ibv_destroy_cq(rig.cq), EBUSY);
	LOGGED("ibv_destroy_cq: a QP still uses the CQ [Device or resource busy]");
}

CASE(counters)
{
	struct rig rig = make_rig();
#if RDMA_CORE_RELEASE >= 65
	struct ibv_comp_cntr_init_attr attr = { .type = IBV_COMP_CNTR_TYPE_BYTES };

	CHECK_NULL(ibv_create_comp_cntr(rig.context, &attr), EOPNOTSUPP);
	LOGGED("ibv_create_comp_cntr: type: EFA counts work requests only (got 1)" UNSUPPORTED);
#else
	uint32_t attr[3] = {};
	struct efadv_comp_cntr_init_attr efa = {};

	CHECK_NULL(efadv_create_comp_cntr(rig.context, (void *)attr, &efa, sizeof(efa)), EOPNOTSUPP);
	LOGGED("efadv_create_comp_cntr: completion counters need libibverbs 65 or later" UNSUPPORTED);
#endif
}

/* The device's name is the only text from outside that reaches the log. */
CASE(text_is_not_a_format)
{
	struct rig rig = make_rig();

	strcpy(rig.context->device->name, "%s%s%n%n%1000000d%%");
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.mr->addr, 0, 0), EINVAL);
	LOGGED("ibv_reg_mr: length must not be 0" INVALID);
}
