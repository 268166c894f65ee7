/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Commands that the kernel refuses with a bare errno, and the rule or likely cause that the log
 * gives. The limits are those of the profile `full`.
 */
#include <arpa/inet.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "heap.h"
#include "log.h"

#define NO_MEMORY " [Cannot allocate memory]"
#define BUSY " [Device or resource busy]"
#define REACHED(limit, value) \
	"the device has probably reached " limit ", which is " #value " for all processes together" NO_MEMORY
#define MEMLOCK "the process has probably reached RLIMIT_MEMLOCK (ulimit -l), which is 65536 bytes; "
#define PAGE_BUDGET                                                                                \
	"the device has probably used up its budget of registered pages, or reached max_mr; huge " \
	"pages take less of the budget" NO_MEMORY
#define OP(name) IBV_QP_ATTACH_COMP_CNTR_OP_##name

/* Repeats a call until the device has no more. */
#define EXHAUST(call)                    \
	do {                             \
		while (call)             \
			;                \
		CHECK_EQ(errno, ENOMEM); \
	} while (0)

static struct ibv_ah_attr own_address(const struct rig *rig)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(rig->context, 1, 0, &attr.grh.dgid));
	return attr;
}

static struct ibv_comp_cntr *try_counter(const struct rig *rig)
{
	return ibv_create_comp_cntr(rig->context, &(struct ibv_comp_cntr_init_attr){ 0 });
}

CASE(the_device_runs_out, "max_qp=8 max_cq=9 max_pd=10 max_counters=11")
{
	struct rig rig = make_rig();
	struct ibv_qp_init_attr_ex qp = rig_qp_attr(&rig, 8);

	EXHAUST(try_qp(&qp));
	LOGGED("efadv_create_qp_ex: " REACHED("max_qp", 8));
	EXHAUST(ibv_create_cq(rig.context, 8, NULL, NULL, 0));
	LOGGED("ibv_create_cq: " REACHED("max_cq", 9));
	EXHAUST(ibv_alloc_pd(rig.context));
	LOGGED("ibv_alloc_pd: " REACHED("max_pd", 10));

	/* In a dmabuf, the values lock no memory. */
	struct efadv_memory_location place = { .type = EFADV_MEMORY_LOCATION_DMABUF,
					       .dmabuf.fd = make_dmabuf(4096).fd };
	struct efadv_comp_cntr_init_attr efa = { .flags = 3, .comp_cntr_ext_mem = place, .err_cntr_ext_mem = place };

	EXHAUST(efadv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }, &efa, sizeof(efa)));
	LOGGED("efadv_create_comp_cntr: " REACHED("max_counters", 11));
}

CASE(no_ah_is_left, "max_ah=1")
{
	struct rig rig = make_rig();
	struct ibv_ah_attr attr = own_address(&rig);

	CHECK_NULL(ibv_create_ah(MUST(ibv_alloc_pd(rig.context)), &attr), ENOMEM);
	LOGGED("ibv_create_ah: " REACHED("max_ah", 1));
}

CASE(no_context_is_left, "fault=command:name=get-context,nth=2")
{
	struct rig rig = make_rig();

	CHECK_NULL(ibv_open_device(rig.context->device), ENOMEM);
	LOGGED("ibv_open_device: the device probably has too many contexts open, in all processes together" NO_MEMORY);
}

CASE(addresses, "fault=command:name=create-ah,nth=2,errno=EINVAL")
{
	struct rig rig = make_rig();
	struct ibv_ah_attr far = own_address(&rig), second_port = far;
	struct ibv_port_attr port;

	inet_pton(AF_INET6, "2001:db8::a:1", &far.grh.dgid);
	CHECK_NULL(ibv_create_ah(rig.pd, &far), EINVAL);
	LOGGED("ibv_create_ah: grh.dgid 2001:0db8:0000:0000:0000:0000:000a:0001: the device cannot reach it: "
	       "it is not an EFA address, or is in another Availability Zone" INVALID);
	second_port.port_num = 2;
	CHECK_NULL(ibv_create_ah(rig.pd, &second_port), EINVAL);
	LOGGED("ibv_create_ah: port_num must be 1 (got 2)" INVALID);
	CHECK_EQ(ibv_query_port(rig.context, 2, &port), EINVAL);
	LOGGED("ibv_query_port: port_num must be 1 (got 2)" INVALID);
}

CASE(regions)
{
	struct rig rig = make_rig();
	void *read_only = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int dmabuf = make_dmabuf(4096).fd;

	CHECK_NULL(ibv_reg_mr(rig.pd, (void *)4096, 64, 0), EFAULT);
	LOGGED("ibv_reg_mr: 64 bytes at 0x1000: not all of it is mapped and able to be pinned [Bad address]");
	CHECK_NULL(ibv_reg_mr(rig.pd, read_only, 64, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	LOGGED("ibv_reg_mr: 64 bytes at %p: not all of it is mapped, writable and able to be pinned [Bad address]",
	       read_only);
	CHECK_NULL(ibv_reg_mr_iova(rig.pd, rig.memory, 64, 8, 0), EINVAL);
	LOGGED("ibv_reg_mr: iova must have the memory's offset within a page" INVALID);
	CHECK_NULL(ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, -1, 0), EBADF);
	LOGGED("ibv_reg_dmabuf_mr: the dmabuf's fd is not an open descriptor (got -1) [Bad file descriptor]");
	CHECK_NULL(ibv_reg_dmabuf_mr(rig.pd, 0, 8192, 0, dmabuf, 0), EINVAL);
	LOGGED("ibv_reg_dmabuf_mr: 8192 bytes at 0x0: fd is not a dmabuf, or the range is not within it" INVALID);
	CHECK_NULL(try_dmabuf_cq(rig.context, 1024, dmabuf, 0, 4096, NULL), EINVAL);
	LOGGED("efadv_create_cq: 4096 bytes at 0x0: ext_mem_dmabuf must be contiguous, within a dmabuf, and as "
	       "large as the ring in whole pages" INVALID);
}

CASE(a_part_without_rdma_write, "rdma_write=false")
{
	struct rig rig = { .context = open_device() };

	note_device(rig.context);
	rig.pd = MUST(ibv_alloc_pd(rig.context));
	struct ibv_qp_init_attr_ex qp = qp_attr(rig.pd, ibv_cq_ex_to_cq(make_cq(rig.context, 8)), 8, OPS_ALL);

	CHECK_NULL(try_qp(&qp), EOPNOTSUPP);
	LOGGED("efadv_create_qp_ex: send_ops_flags: IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM "
	       "is not supported by this device" UNSUPPORTED);
	CHECK_NULL(ibv_reg_mr(rig.pd, &rig, sizeof(rig), ACCESS_ALL), EOPNOTSUPP);
	LOGGED("ibv_reg_mr: access: IBV_ACCESS_REMOTE_WRITE is not supported by this device" UNSUPPORTED);
	qp.qp_type = IBV_QPT_UD;
	qp.send_ops_flags = IBV_QP_EX_WITH_RDMA_READ;
	CHECK_NULL(try_qp(&qp), EOPNOTSUPP);
	LOGGED("ibv_create_qp_ex: send_ops_flags: IBV_QP_EX_WITH_RDMA_READ needs an SRD QP" UNSUPPORTED);
}

/* Lowers the limit on locked memory. Returns whether this process is exempt from it, if it may be. */
static bool limit_locked_memory(bool may_be_exempt)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2];

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 65536, 65536 }));
	if (!may_be_exempt) {
		CHECK_OK(syscall(SYS_capget, &header, sets));
		sets[0].effective &= ~(1u << CAP_IPC_LOCK);
		CHECK_OK(syscall(SYS_capset, &header, sets));
	}
	/* The kernel itself is asked. */
	void *memory = MUST(calloc(1, 1 << 18));

	return !mlock(memory, 1 << 18);
}

CASE(registration_under_a_limit_on_locked_memory, "max_mr=1")
{
	struct rig rig = make_rig();

	for (int may_be_exempt = 1; may_be_exempt >= 0; may_be_exempt--) {
		bool exempt = limit_locked_memory(may_be_exempt);

		CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 64, 0), ENOMEM);
		if (exempt)
			LOGGED("ibv_reg_mr: 64 bytes at %p: " PAGE_BUDGET, rig.memory);
		else
			LOGGED("ibv_reg_mr: " MEMLOCK
			       "if not, the device has used up its budget of registered pages" NO_MEMORY);
	}
	CHECK_NULL(ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, make_dmabuf(4096).fd, 0), ENOMEM);
	LOGGED("ibv_reg_dmabuf_mr: 4096 bytes at 0x0: " PAGE_BUDGET);
}

CASE(a_counter_under_a_limit_on_locked_memory, "fault=command:name=create-counter")
{
	struct rig rig = make_rig();

	CHECK(!limit_locked_memory(false));
	CHECK_NULL(try_counter(&rig), ENOMEM);
	LOGGED("ibv_create_comp_cntr: " MEMLOCK
	       "each counter locks two pages; if not, the device has reached max_counters" NO_MEMORY);
}

CASE(no_locked_memory_at_all, "memlock=true")
{
	struct rig rig = make_rig();

	CHECK(!limit_locked_memory(false));
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 64, 0), EPERM);
	LOGGED("ibv_reg_mr: RLIMIT_MEMLOCK (ulimit -l) is 0 [Operation not permitted]");
	CHECK_NULL(try_counter(&rig), EPERM);
	LOGGED("ibv_create_comp_cntr: RLIMIT_MEMLOCK (ulimit -l) is 0 [Operation not permitted]");
}

#define MODIFY(qp, mask, ...) ibv_modify_qp(qp, &(struct ibv_qp_attr){ __VA_ARGS__ }, mask)

CASE(qp_states)
{
	struct rig rig = make_rig();
	int to_init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	struct ibv_qp_init_attr init_attr;
	struct ibv_qp_attr attr;

	CHECK_EQ(ibv_query_qp(rig.qp, &attr, IBV_QP_STATE | IBV_QP_PATH_MTU, &init_attr), EOPNOTSUPP);
	LOGGED("ibv_query_qp: attr_mask: IBV_QP_PATH_MTU is not supported by this device" UNSUPPORTED);
	CHECK_EQ(MODIFY(rig.qp, IBV_QP_SQ_PSN, 0), EINVAL);
	LOGGED("ibv_modify_qp: going from RTS to RTS does not take IBV_QP_SQ_PSN" INVALID);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_RESET));
	CHECK_EQ(MODIFY(rig.qp, to_init | IBV_QP_ACCESS_FLAGS, .qp_state = IBV_QPS_INIT, .port_num = 1), EOPNOTSUPP);
	LOGGED("ibv_modify_qp: attr_mask: IBV_QP_ACCESS_FLAGS is not supported by this device" UNSUPPORTED);
	CHECK_EQ(MODIFY(rig.qp, IBV_QP_STATE | IBV_QP_PKEY_INDEX, .qp_state = IBV_QPS_INIT), EINVAL);
	LOGGED("ibv_modify_qp: going from RESET to INIT also needs IBV_QP_PORT | IBV_QP_QKEY" INVALID);
	CHECK_EQ(MODIFY(rig.qp, to_init, .qp_state = IBV_QPS_INIT, .port_num = 0), EINVAL);
	LOGGED("ibv_modify_qp: port_num must be 1 (got 0)" INVALID);
	CHECK_EQ(MODIFY(rig.qp, to_init, .qp_state = IBV_QPS_INIT, .port_num = 1, .pkey_index = 3), EOPNOTSUPP);
	LOGGED("ibv_modify_qp: pkey_index must be 0 (got 3)" UNSUPPORTED);
}

static int attach(struct rig *rig, struct ibv_comp_cntr *counter, uint32_t ops)
{
	return ibv_qp_attach_comp_cntr(rig->qp, counter, &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = ops });
}

CASE(counters, "counter_ops=0x1f")
{
	struct rig rig = make_rig();
	struct ibv_comp_cntr *counter = MUST(try_counter(&rig));
	struct efadv_comp_cntr_init_attr misaligned = { .flags = EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM,
							.err_cntr_ext_mem.ptr = rig.memory + 4 };

	CHECK_EQ(attach(&rig, counter, OP(SEND)), EINVAL);
	LOGGED("ibv_qp_attach_comp_cntr: a counter can be attached only in RESET or INIT, and the QP is in RTS" INVALID);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_RESET));
	CHECK_EQ(attach(&rig, counter, 0), EINVAL);
	LOGGED("ibv_qp_attach_comp_cntr: op_mask must name at least one operation" INVALID);
	int error = attach(&rig, counter, OP(REMOTE_RDMA_WRITE));

	LOGGED("ibv_qp_attach_comp_cntr: op_mask: IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE is not supported by "
	       "this device [%s]", strerror(error));
	CHECK_OK(attach(&rig, counter, OP(SEND) | OP(RDMA_READ)));
	CHECK_EQ(attach(&rig, counter, OP(SEND) | OP(RECV)), EBUSY);
	LOGGED("ibv_qp_attach_comp_cntr: op_mask: IBV_QP_ATTACH_COMP_CNTR_OP_SEND already has a counter on this QP" BUSY);
	CHECK_EQ(ibv_destroy_comp_cntr(counter), EBUSY);
	LOGGED("ibv_destroy_comp_cntr: the counter is attached to a QP, and only destroying the QP detaches it" BUSY);
	CHECK_EQ(ibv_set_comp_cntr(counter, 1u << 31), EINVAL);
	LOGGED("ibv_set_comp_cntr: value: asked 2147483648, the device allows 2147483647" INVALID);
	CHECK_NULL(efadv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }, &misaligned,
					  sizeof(misaligned)), EINVAL);
	LOGGED("efadv_create_comp_cntr: 8 bytes at %p: ptr must be 8-byte aligned" INVALID, rig.memory + 4);
}

CASE(objects_in_use)
{
	struct rig rig = make_rig();

	CHECK_EQ(ibv_dealloc_pd(rig.pd), EBUSY);
	LOGGED("ibv_dealloc_pd: QPs, MRs or AHs still use the PD" BUSY);
}

CASE(the_device_has_gone, "fault=command:name=destroy-ah,errno=EIO")
{
	struct rig rig = make_rig();

	CHECK_EQ(ibv_destroy_ah(rig.ah), EIO);
	LOGGED("ibv_destroy_ah: the destroy-AH command failed: the device has been removed or reset [Input/output error]");
}

CASE(the_firmware_has_stopped, "fault=firmware-hang:command=40")
{
	struct ibv_context *context = make_rig().context;

	while (ibv_alloc_pd(context))
		;
	CHECK_EQ(errno, ETIME);
	LOGGED("ibv_alloc_pd: the alloc-PD command failed: the device's firmware has stopped answering [Timer expired]");
	CHECK_NULL(ibv_alloc_pd(context), ENODEV);
	LOGGED("ibv_alloc_pd: the alloc-PD command failed: the device's firmware has stopped answering [No such device]");
}

/* The data path logs under its locks, where the allocator must not be called. */
CASE(the_first_line_allocates_nothing)
{
	struct rig rig = make_rig();
	struct ibv_send_wr unsignalled = rig_send_wr(&rig, 1, NULL, 0);

	unsignalled.send_flags = 0;
	allocations_made = 0;
	CHECK_EQ(rig_post(&rig, &unsignalled), EINVAL);
	CHECK_EQ(allocations_made, 0);
	CHECK_EQ(next_line() != NULL, log_level() > 0);
}
