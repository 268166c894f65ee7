/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Objects of another provider, as a program that also drives another kind of NIC may pass by mistake. */
#include <sys/mman.h>

#include "rig.h"

enum { NO_SUCH_HANDLE = 9999 };

/* Copies an object's public part to the end of a page, beyond which nothing may be touched. */
static void *fenced_copy(const void *object, size_t size)
{
	const size_t page = sysconf(_SC_PAGESIZE);
	uint8_t *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(pages != MAP_FAILED);
	CHECK_OK(mprotect(pages + page, page, PROT_NONE));
	return memcpy(pages + page - size, object, size);
}

static struct ibv_context *foreign_context(const struct rig *rig)
{
	/* libibverbs keeps the address of a provider's table of operations right after the device. */
	static const uint8_t operations[128];
	static struct {
		struct ibv_device device;
		const void *operations;
	} device = { .device.name = "other_0", .operations = operations };
	struct verbs_context *context = fenced_copy(verbs_get_ctx(rig->context), sizeof(*context));

	context->context.device = &device.device;
	return &context->context;
}

static struct ibv_cq *foreign_cq(const struct rig *rig, uint32_t handle)
{
	return fenced_copy(&(struct ibv_cq){ .context = foreign_context(rig), .handle = handle }, sizeof(struct ibv_cq));
}

static struct ibv_pd *foreign_pd(const struct rig *rig, uint32_t handle)
{
	return fenced_copy(&(struct ibv_pd){ .context = foreign_context(rig), .handle = handle }, sizeof(struct ibv_pd));
}

/* The C provider passes on whatever the kernel says of the handle. */
static void check_refused(const struct ibv_qp *qp)
{
	CHECK(!qp);
	CHECK(errno == EINVAL || (errno == ENOENT && on_stock()));
}

static void check_qps_are_refused(struct rig *rig, struct ibv_cq *cq, struct ibv_pd *pd)
{
	struct ibv_qp_init_attr_ex good = rig_qp_attr(rig, 8), bad[] = { good, good, good };

	bad[0].send_cq = bad[1].recv_cq = cq;
	bad[2].pd = pd;
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };

		check_refused(efadv_create_qp_ex(rig->context, &bad[i], &efa, sizeof(efa)));
		bad[i].qp_type = IBV_QPT_UD;
		bad[i].send_ops_flags = OPS_SEND;
		check_refused(ibv_create_qp_ex(rig->context, &bad[i]));
		/* This one goes to the domain's own provider. */
		if (bad[i].pd != pd)
			check_refused(ibv_create_qp(rig->pd, (struct ibv_qp_init_attr *)&bad[i]));
	}
	rig_close(rig);
}

CASE(a_qp_with_a_foreign_cq_or_domain_is_einval, PASSIVE)
{
	struct rig rig = rig_open();

	check_qps_are_refused(&rig, foreign_cq(&rig, NO_SUCH_HANDLE), foreign_pd(&rig, NO_SUCH_HANDLE));
}

/* Each context numbers its handles from 0, so the kernel often takes a foreign one for its own. */
CASE(a_foreign_handle_that_the_kernel_knows_is_einval, PASSIVE "stock=wrong")
{
	struct rig rig = rig_open();

	trigger_fault();
	check_qps_are_refused(&rig, foreign_cq(&rig, rig.cq->handle), foreign_pd(&rig, rig.pd->handle));
}

CASE(a_cq_or_parent_domain_with_a_foreign_domain_is_einval, PASSIVE "stock=SIGSEGV")
{
	struct rig rig = rig_open();
	struct ibv_pd *pd = foreign_pd(&rig, rig.pd->handle);
	struct ibv_td *td = fenced_copy(&(struct ibv_td){ pd->context }, sizeof(*td));
	struct ibv_cq_init_attr_ex cq = { .cqe = 8, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = pd };

	trigger_fault();
	CHECK_NULL(ibv_create_cq_ex(rig.context, &cq), EINVAL);
	CHECK_NULL(ibv_alloc_parent_domain(rig.context, &(struct ibv_parent_domain_init_attr){ .pd = pd }), EINVAL);
	CHECK_NULL(try_parent_domain(rig.pd, td), EINVAL);
	rig_close(&rig);
}
