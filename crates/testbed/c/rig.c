/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "rig.h"

#include <signal.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>

struct variant variant;

uint64_t setting(const char *key)
{
	char name[64];

	snprintf(name, sizeof(name), "EFA_TEST_%s", key);
	const char *value = getenv(name);

	if (!value)
		FAIL("the runner does not set %s", key);
	return strcmp(value, "true") ? strtoull(value, NULL, 0) : 1;
}

static bool is_passive(void)
{
	return getenv("EFA_TEST_passive") && setting("passive");
}

void trigger_fault(void)
{
	if (!on_stock())
		return;
	/* A limit on CPU time, unlike one on the clock, tells spinning from a busy machine. */
	struct itimerval limit = { .it_value.tv_usec = 300000 };

	CHECK_OK(setitimer(ITIMER_VIRTUAL, &limit, NULL));
	CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
	fputs("triggering the fault\n", stderr);
}

void run_variants(void (*body)(void))
{
	for (unsigned int bits = 0; bits < 8; bits++) {
		variant = (struct variant){ bits & 1, bits & 2, bits & 4 };
		/* Only a device and a kernel that allow more inline data have 128-byte WQEs. */
		if (variant.wqe128 && getenv("EFA_TEST_inline_size_ex") && setting("inline_size_ex") <= 32)
			continue;
		fprintf(stderr, "%s, %d-byte WQEs, %s interfaces\n",
			variant.thread_domain ? "thread domain" : "locked",
			variant.wqe128 ? 128 : 64, variant.extended ? "extended" : "plain");
		body();
	}
}

struct ibv_pd *try_parent_domain(struct ibv_pd *pd, struct ibv_td *td)
{
	struct ibv_parent_domain_init_attr attr = { .pd = pd, .td = td };

	return ibv_alloc_parent_domain(pd->context, &attr);
}

static struct rig open_without_qp(struct rig_options options)
{
	struct rig rig = { .context = open_device_at(options.device) };
	uint32_t caps = efa_caps(rig.context);
	unsigned int access = IBV_ACCESS_LOCAL_WRITE;

	if (caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
		access |= IBV_ACCESS_REMOTE_READ;
	if (caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE)
		access |= IBV_ACCESS_REMOTE_WRITE;
	rig.pd = rig.base_pd = MUST(ibv_alloc_pd(rig.context));
	if (variant.thread_domain) {
		rig.td = MUST(ibv_alloc_td(rig.context, &(struct ibv_td_init_attr){ 0 }));
		rig.pd = MUST(try_parent_domain(rig.base_pd, rig.td));
	}
	rig.ah = make_ah(rig.pd);
	rig.mr = make_mr(rig.pd, options.mr_bytes ?: RIG_MR_BYTES, access);
	rig.memory = rig.mr->addr;
	if (options.with_channel)
		rig.channel = MUST(ibv_create_comp_channel(rig.context));

	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, options.cq_depth ?: RIG_CQ_DEPTH);

	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
	return rig;
}

static void attach_counter(struct rig *rig, uint32_t operations)
{
#if RDMA_CORE_RELEASE >= 65
	struct ibv_comp_cntr_init_attr init = { .type = IBV_COMP_CNTR_TYPE_WRS };
	struct ibv_qp_attach_comp_cntr_attr attach = { .op_mask = operations };

	rig->counter = MUST(ibv_create_comp_cntr(rig->context, &init));
	CHECK_OK(ibv_qp_attach_comp_cntr(rig->qp, rig->counter, &attach));
#else
	(void)rig, (void)operations;
	FAIL("completion counters need rdma-core 65");
#endif
}

struct rig rig_make(struct rig_options options)
{
	struct rig rig = open_without_qp(options);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, options.depth ?: 64);
	struct efadv_qp_init_attr efa_attr = { .flags = options.efa_flags };
	struct ibv_qp_attr ready = { .qp_state = IBV_QPS_RTS, .rnr_retry = options.retries };

	if (options.inline_size)
		attr.cap.max_inline_data = options.inline_size;
	if (options.datagram) {
		attr.qp_type = IBV_QPT_UD;
		attr.send_ops_flags = OPS_SEND;
	}
	rig_create_qp(&rig, attr, options.datagram ? NULL : &efa_attr);
	if (options.counted)
		attach_counter(&rig, options.counted);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_INIT));
	CHECK_OK(move_qp(rig.qp, IBV_QPS_RTR));
	CHECK_OK(ibv_modify_qp(rig.qp, &ready,
			       IBV_QP_STATE | IBV_QP_SQ_PSN | (options.limit_retries ? IBV_QP_RNR_RETRY : 0)));
	return rig;
}

struct rig rig_open(void)
{
	return open_without_qp((struct rig_options){ 0 });
}

struct rig rig_start(uint32_t depth)
{
	return RIG(.depth = depth);
}

void rig_pair(struct rig *a, struct rig *b, uint32_t depth)
{
	*a = rig_start(depth);
	*b = rig_start(depth);
	a->peer = b->qp->qp_num;
	b->peer = a->qp->qp_num;
}

void rig_close(struct rig *rig)
{
	if (rig->qp)
		rig_destroy_qp(rig);
#if RDMA_CORE_RELEASE >= 65
	if (rig->counter)
		CHECK_OK(ibv_destroy_comp_cntr(rig->counter));
#endif
	CHECK_OK(ibv_destroy_cq(rig->cq));
	if (rig->channel)
		CHECK_OK(ibv_destroy_comp_channel(rig->channel));
	free_mr(rig->mr);
	CHECK_OK(ibv_destroy_ah(rig->ah));
	if (rig->td) {
		CHECK_OK(ibv_dealloc_pd(rig->pd));
		CHECK_OK(ibv_dealloc_td(rig->td));
	}
	CHECK_OK(ibv_dealloc_pd(rig->base_pd));
	CHECK_OK(ibv_close_device(rig->context));
}

struct ibv_cq_init_attr_ex rig_cq_attr(const struct rig *rig, int depth)
{
	return (struct ibv_cq_init_attr_ex){
		.cqe = depth,
		.channel = rig->channel,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = rig->td ? IBV_CQ_INIT_ATTR_MASK_PD : 0,
		.parent_domain = rig->td ? rig->pd : NULL,
	};
}

void rig_replace_cq(struct rig *rig, struct ibv_cq_ex *cqx)
{
	if (rig->cq)
		CHECK_OK(ibv_destroy_cq(rig->cq));
	rig->cqx = cqx;
	rig->cq = ibv_cq_ex_to_cq(cqx);
	if (is_passive())
		CHECK_OK(puppet_cq_attach(&rig->nic_cq, rig->cq, setting("sub_cqs")));
}

struct ibv_qp_init_attr_ex rig_qp_attr(const struct rig *rig, uint32_t depth)
{
	uint32_t caps = efa_caps(rig->context);
	uint64_t ops = OPS_SEND | (caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ ? IBV_QP_EX_WITH_RDMA_READ : 0) |
		       (caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE ? OPS_WRITE : 0);
	struct ibv_qp_init_attr_ex attr = qp_attr(rig->pd, rig->cq, depth, ops);

	attr.cap.max_inline_data = variant.wqe128 ? 80 : 32;
	return attr;
}

void rig_create_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr,
		   struct efadv_qp_init_attr *efa_attr)
{
	rig->qp = efa_attr ? MUST(efadv_create_qp_ex(rig->context, &attr, efa_attr, sizeof(*efa_attr))) :
			     MUST(try_qp(&attr));
	rig->qpx = ibv_qp_to_qp_ex(rig->qp);
	rig->cap = attr.cap;
	rig->peer = is_passive() ? 0xbeef : rig->qp->qp_num;
	if (is_passive())
		CHECK_OK(puppet_qp_attach(&rig->nic, rig->qp));
}

void rig_add_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr,
		struct efadv_qp_init_attr *efa_attr)
{
	rig_create_qp(rig, attr, efa_attr);
	ready_qp(rig->qp);
}

void rig_destroy_qp(struct rig *rig)
{
	CHECK_OK(ibv_destroy_qp(rig->qp));
	rig->qp = NULL;
}

void rig_reset_qp(struct rig *rig)
{
	CHECK_OK(move_qp(rig->qp, IBV_QPS_RESET));
	if (is_passive())
		puppet_qp_reset(&rig->nic);
	ready_qp(rig->qp);
}

uint16_t ah_number(struct ibv_ah *ah)
{
	struct efadv_ah_attr attr;

	CHECK_OK(efadv_query_ah(ah, &attr, sizeof(attr)));
	return attr.ahn;
}

uint32_t efa_caps(struct ibv_context *context)
{
	struct efadv_device_attr attr;

	CHECK_OK(efadv_query_device(context, &attr, sizeof(attr)));
	return attr.device_caps;
}

/*
 * A real kernel wants a real dmabuf, and for a CQ a contiguous one. The cases give a CQ 64 KiB or
 * more, so such a buffer is the start of a huge page.
 */
static struct dmabuf make_udmabuf(int device, size_t length)
{
	const bool is_huge = length >= 65536;
	const size_t file_size = is_huge ? 2 << 20 : length;
	int memfd = memfd_create("dmabuf", MFD_ALLOW_SEALING | (is_huge ? MFD_HUGETLB : 0));
	struct dmabuf buffer;

	CHECK(length <= file_size);
	CHECK_OK(ftruncate(memfd, file_size));
	CHECK_OK(fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK));
	buffer.memory = mmap(NULL, file_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memfd, 0);
	buffer.fd = ioctl(device, UDMABUF_CREATE, &(struct udmabuf_create){ .memfd = memfd, .size = length });
	CHECK(buffer.memory != MAP_FAILED && buffer.fd >= 0);
	close(memfd);
	close(device);
	return buffer;
}

struct dmabuf make_dmabuf(size_t length)
{
	int device = getenv("EFA_TEST_REAL_KERNEL") ? open("/dev/udmabuf", O_RDWR) : -1;

	if (device >= 0)
		return make_udmabuf(device, length);
	struct dmabuf buffer = { .fd = memfd_create("dmabuf", 0) };

	CHECK_OK(ftruncate(buffer.fd, length));
	buffer.memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, buffer.fd, 0);
	CHECK(buffer.memory != MAP_FAILED);
	return buffer;
}

struct ibv_cq_ex *try_dmabuf_cq(struct ibv_context *context, int depth, int fd, uint64_t offset,
				uint64_t length, uint8_t *cpu_view)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = depth, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_cq_init_attr efa_attr = {
		.flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
		.ext_mem_dmabuf = { .buffer = cpu_view, .length = length, .offset = offset, .fd = fd },
	};

	return efadv_create_cq(context, &attr, &efa_attr, sizeof(efa_attr));
}
