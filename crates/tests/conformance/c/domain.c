// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Protection, thread and parent domains. */
#include "rig.h"

CASE(pds_are_counted_by_the_device, "max_pd=2")
{
	struct ibv_context *context = open_device();
	struct ibv_pd *first = MUST(ibv_alloc_pd(context)), *second = MUST(ibv_alloc_pd(context));

	CHECK(first->context == context);
	CHECK(first->handle != second->handle);
	CHECK_NULL(ibv_alloc_pd(context), ENOMEM);
	CHECK_OK(ibv_dealloc_pd(first));
	MUST(ibv_alloc_pd(context));
}

CASE(a_pd_in_use_is_busy_and_stays_usable)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	struct ibv_mr *mr = make_mr(pd, 64, 0);

	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_destroy_ah(make_ah(pd)));
	free_mr(mr);
	CHECK_OK(ibv_dealloc_pd(pd));
}

CASE(thread_domain)
{
	struct ibv_context *context = open_device();
	struct ibv_td *td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));

	CHECK(td->context == context);
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_NULL(ibv_alloc_td(context, &(struct ibv_td_init_attr){ .comp_mask = 1 }), EOPNOTSUPP);
}

CASE(parent_domains_hold_their_pd_and_td)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_td *td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_pd *parents[] = { MUST(try_parent_domain(pd, td)), MUST(try_parent_domain(pd, td)) };
	struct ibv_pd *without_td = MUST(try_parent_domain(pd, NULL));

	for (size_t i = 0; i < ARRAY_SIZE(parents); i++) {
		CHECK(parents[i]->context == context);
		CHECK_EQ(parents[i]->handle, pd->handle);
		CHECK_EQ(ibv_dealloc_td(td), EBUSY);
		CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
		CHECK_OK(ibv_dealloc_pd(parents[i]));
	}
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_dealloc_pd(without_td));
	CHECK_OK(ibv_dealloc_pd(pd));
}

CASE(parent_domain_arguments)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_td *td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_parent_domain_init_attr attr = { .td = td };

	CHECK_NULL(ibv_alloc_parent_domain(context, &attr), EINVAL);
	attr.pd = pd;
	for (int bit = 0; bit < 32; bit++) {
		attr.comp_mask = 1u << bit;
		if (attr.comp_mask != IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)
			CHECK_NULL(ibv_alloc_parent_domain(context, &attr), EOPNOTSUPP);
	}
	attr.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
	struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(context, &attr));

	CHECK_NULL(try_parent_domain(parent, td), EINVAL);
	/* No refusal may have left a reference behind. */
	CHECK_OK(ibv_dealloc_pd(parent));
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_OK(ibv_dealloc_pd(pd));
}

CASE(cqs_and_qps_hold_their_parent_domain)
{
	struct rig rig = rig_open();
	struct ibv_pd *parent = MUST(try_parent_domain(rig.pd, NULL));
	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = 8, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent,
	};
	struct ibv_cq_ex *cq = MUST(ibv_create_cq_ex(rig.context, &cq_attr));

	CHECK_EQ(ibv_dealloc_pd(parent), EBUSY);
	rig_create_qp(&rig, qp_attr(parent, rig.cq, 8, OPS_SEND), NULL);
	CHECK(rig.qp->pd == parent);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
	CHECK_EQ(ibv_dealloc_pd(parent), EBUSY);
	rig_destroy_qp(&rig);
	CHECK_OK(ibv_dealloc_pd(parent));
	rig_close(&rig);
}

CASE(refused_objects_do_not_hold_their_parent_domain, "max_qp=1")
{
	struct rig rig = rig_start(8);
	struct ibv_pd *parent = MUST(try_parent_domain(rig.pd, NULL));
	struct ibv_qp_init_attr_ex attr = qp_attr(parent, rig.cq, 8, OPS_SEND);
	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = setting("max_cq_depth") + 1,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
		.parent_domain = parent,
	};

	CHECK_NULL(try_qp(&attr), ENOMEM);
	CHECK_NULL(ibv_create_cq_ex(rig.context, &cq_attr), EINVAL);
	CHECK_NULL(ibv_reg_mr(parent, rig.memory, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK_NULL(ibv_create_ah(parent, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 2 }), EINVAL);
	CHECK_OK(ibv_dealloc_pd(parent));
	rig_close(&rig);
}
