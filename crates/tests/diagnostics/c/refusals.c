/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The rarer refusals of the kernel: mixed contexts, bad places for a counter, old kernels and races. */
#include "log.h"

#define BUSY " [Device or resource busy]"
#define TOO_OLD "the kernel or its EFA driver is too old for this"

static struct ibv_comp_cntr *try_counter_at(const struct rig *rig, struct efadv_memory_location place)
{
	struct efadv_comp_cntr_init_attr efa = { .flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
						 .comp_cntr_ext_mem = place };

	return efadv_create_comp_cntr(rig->context, &(struct ibv_comp_cntr_init_attr){ 0 }, &efa, sizeof(efa));
}

static struct efadv_memory_location in_dmabuf(int fd, uint64_t offset)
{
	return (struct efadv_memory_location){ .type = EFADV_MEMORY_LOCATION_DMABUF,
					       .dmabuf = { .fd = fd, .offset = offset } };
}

/* Without is_global the device is asked for the address 0, which efa-sim accepts unless told not to. */
CASE(routes, "fault=command:name=create-ah,nth=2,errno=EINVAL")
{
	struct rig rig = make_rig();
	struct ibv_ah_attr attr = { .port_num = 1 };

	CHECK_OK(ibv_query_gid(rig.context, 1, 0, &attr.grh.dgid));
	CHECK_NULL(ibv_create_ah(rig.pd, &attr), EINVAL);
	LOGGED("ibv_create_ah: is_global must be 1, because EFA addresses a peer by its GID" INVALID);
	attr.is_global = 1;
	attr.grh.sgid_index = 3;
	CHECK_NULL(ibv_create_ah(rig.pd, &attr), EINVAL);
	LOGGED("ibv_create_ah: grh.sgid_index must be 0 (got 3)" INVALID);
}

CASE(places_of_a_counter)
{
	struct rig rig = make_rig();
	int dmabuf = make_dmabuf(4096).fd;

	CHECK_NULL(try_counter_at(&rig, (struct efadv_memory_location){ .ptr = (void *)4096 }), EFAULT);
	LOGGED("efadv_create_comp_cntr: an external value's ptr is not mapped and writable [Bad address]");
	CHECK_NULL(try_counter_at(&rig, in_dmabuf(-1, 0)), EBADF);
	LOGGED("efadv_create_comp_cntr: the dmabuf's fd is not an open descriptor (got -1) [Bad file descriptor]");
	CHECK_NULL(try_counter_at(&rig, in_dmabuf(dmabuf, 4)), EINVAL);
	LOGGED("efadv_create_comp_cntr: 8 bytes at 0x4: dmabuf.offset must be 8-byte aligned" INVALID);
	CHECK_NULL(try_counter_at(&rig, in_dmabuf(dmabuf, 4096)), EINVAL);
	LOGGED("efadv_create_comp_cntr: an external value's fd is not a dmabuf, or its offset is not within it" INVALID);
}

CASE(a_part_without_counters_or_cqs_in_dmabufs, "counters=false counter_commands=true cq_external_memory=false")
{
	struct rig rig = make_rig();

	CHECK_NULL(ibv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }), EOPNOTSUPP);
	LOGGED("ibv_create_comp_cntr: the device has no completion counters" UNSUPPORTED);
	CHECK(!try_dmabuf_cq(rig.context, 64, make_dmabuf(8192).fd, 0, 8192, NULL));
	LOGGED("efadv_create_cq: the device cannot keep a CQ in a dmabuf [%s]", strerror(errno));
}

/* Handles are numbered within each context, so the kernel notices a foreign one only by chance. */
CASE(objects_of_another_context, "fault=command:name=create-qp,nth=2,errno=EINVAL"
				 " fault=command:name=attach-counter,errno=EINVAL")
{
	struct rig rig = make_rig(), other = rig_open();
	struct ibv_qp_init_attr_ex qp = rig_qp_attr(&rig, 8);
	struct ibv_comp_cntr *counter = MUST(ibv_create_comp_cntr(other.context, &(struct ibv_comp_cntr_init_attr){ 0 }));
	struct ibv_qp_attach_comp_cntr_attr sends = { .op_mask = IBV_QP_ATTACH_COMP_CNTR_OP_SEND };

	qp.recv_cq = other.cq;
	CHECK_NULL(try_qp(&qp), EINVAL);
	LOGGED("efadv_create_qp_ex: the PD and both CQs must belong to the QP's context" INVALID);
	CHECK_EQ(ibv_qp_attach_comp_cntr(rig.qp, counter, &sends), EINVAL);
	LOGGED("ibv_qp_attach_comp_cntr: the counter and the QP belong to different contexts" INVALID);
}

CASE(a_service_level, "fault=command:name=create-qp,nth=2,errno=EINVAL")
{
	struct rig rig = make_rig();
	struct ibv_qp_init_attr_ex qp = rig_qp_attr(&rig, 8);
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD, .sl = 8 };

	CHECK_NULL(efadv_create_qp_ex(rig.context, &qp, &efa, sizeof(efa)), EINVAL);
	LOGGED("efadv_create_qp_ex: sl: the device probably lacks this service level (got 8)" INVALID);
}

CASE(a_kernel_or_device_of_another_age, "dmabuf=false fault=command:name=query-mr,errno=EPROTONOSUPPORT"
					" fault=command:name=get-context,nth=2,errno=EOPNOTSUPP")
{
	struct rig rig = make_rig();
	struct efadv_mr_attr attr;

	CHECK_EQ(efadv_query_mr(rig.mr, &attr, sizeof(attr)), EPROTONOSUPPORT);
	LOGGED("efadv_query_mr: " TOO_OLD " [Protocol not supported]");
	CHECK(!ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, make_dmabuf(4096).fd, 0));
	LOGGED("ibv_reg_dmabuf_mr: " TOO_OLD " [%s]", strerror(errno));
	CHECK_NULL(ibv_open_device(rig.context->device), EOPNOTSUPP);
	LOGGED("ibv_open_device: the device needs a feature that this provider does not know" UNSUPPORTED);
}

CASE(races, "fault=command:name=dereg-mr,errno=EBUSY fault=command:name=destroy-ah,errno=ENOENT"
	    " fault=command:name=modify-counter,errno=EBUSY")
{
	struct rig rig = make_rig();
	struct ibv_comp_cntr *counter = MUST(ibv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }));

	CHECK_EQ(ibv_dereg_mr(rig.mr), EBUSY);
	LOGGED("ibv_dereg_mr: another thread has a command in progress on the object" BUSY);
	CHECK_EQ(ibv_destroy_ah(rig.ah), ENOENT);
	LOGGED("ibv_destroy_ah: the kernel does not know the handle: was it destroyed, perhaps across a fork? "
	       "[No such file or directory]");
	CHECK_EQ(ibv_set_comp_cntr(counter, 1), EBUSY);
	LOGGED("ibv_set_comp_cntr: another thread has a command in progress on the counter" BUSY);
}

/* ib_write_lat asks for this of any device that has RDMA write. */
CASE(inline_writes_on_a_part_without_wide_wqes, "base='efa1'")
{
	struct rig rig = make_rig();
	struct ibv_qp_init_attr_ex qp = rig_qp_attr(&rig, 16);
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
					  .flags = EFADV_QP_FLAGS_INLINE_WRITE };

	CHECK_NULL(efadv_create_qp_ex(rig.context, &qp, &efa, sizeof(efa)), EINVAL);
	LOGGED_WITH("EFADV_QP_FLAGS_INLINE_WRITE");
}
