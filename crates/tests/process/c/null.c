/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* NULL is taken wherever the C provider takes it. */
#include "rig.h"

CASE(conversions_are_pointer_arithmetic)
{
	uintptr_t cq_offset = (uintptr_t)efadv_cq_from_ibv_cq_ex(NULL);
	uintptr_t qp_offset = (uintptr_t)efadv_qp_from_ibv_qp_ex(NULL);
	struct rig rig = RIG();
	void *unmapped = (void *)4096;

	CHECK_EQ(efadv_cq_from_ibv_cq_ex(NULL), cq_offset);
	CHECK_EQ(efadv_qp_from_ibv_qp_ex(NULL), qp_offset);
	CHECK_EQ(efadv_cq_from_ibv_cq_ex(unmapped), 4096 + cq_offset);
	CHECK_EQ(efadv_qp_from_ibv_qp_ex(unmapped), 4096 + qp_offset);
	CHECK_EQ(efadv_cq_from_ibv_cq_ex(rig.cqx), (uintptr_t)rig.cqx + cq_offset);
	CHECK_EQ(efadv_qp_from_ibv_qp_ex(rig.qpx), (uintptr_t)rig.qpx + qp_offset);
}

CASE(a_struct_that_is_too_short_is_not_looked_at)
{
	struct rig rig = RIG();
	struct ibv_qp_init_attr_ex qp = rig_qp_attr(&rig, 8);

	CHECK_EQ(efadv_query_device(rig.context, NULL, 0), EINVAL);
	CHECK_EQ(efadv_query_ah(rig.ah, NULL, 0), EINVAL);
	CHECK_EQ(efadv_query_mr(rig.mr, NULL, 0), EINVAL);
	CHECK_EQ(efadv_query_cq(rig.cq, NULL, 0), EINVAL);
	CHECK_EQ(efadv_query_qp_wqs(rig.qp, NULL, NULL, 0), EINVAL);
	CHECK_EQ(efadv_get_max_rq_depth(rig.context, NULL, 0), -EINVAL);
	CHECK_NULL(efadv_create_cq(rig.context, NULL, NULL, 0), EINVAL);
	CHECK_NULL(efadv_create_qp_ex(rig.context, &qp, NULL, 0), EINVAL);
	CHECK_NULL(efadv_create_comp_cntr(rig.context, NULL, NULL, 0), EINVAL);
}

CASE(arguments_after_a_bad_one_are_not_looked_at)
{
	struct rig rig = RIG();
	struct efadv_cq_init_attr bad_mask = { .comp_mask = 1 }, bad_flags = { .wc_flags = 1 << 20 };
	struct ibv_qp_init_attr_ex datagram = { .qp_type = IBV_QPT_UD };
	struct ibv_comp_cntr_init_attr bytes = { .type = IBV_COMP_CNTR_TYPE_BYTES };

	CHECK_NULL(efadv_create_cq(rig.context, NULL, &bad_mask, sizeof(bad_mask)), EINVAL);
	CHECK_NULL(efadv_create_cq(rig.context, NULL, &bad_flags, sizeof(bad_flags)), EOPNOTSUPP);
	CHECK_NULL(efadv_create_qp_ex(rig.context, &datagram, NULL, sizeof(struct efadv_qp_init_attr)), EINVAL);
	CHECK_NULL(ibv_create_comp_cntr(rig.context, &bytes), EOPNOTSUPP);
}

CASE(missing_objects_are_refused)
{
	struct rig rig = RIG();
	struct ibv_qp_init_attr_ex no_send_cq = rig_qp_attr(&rig, 8), no_recv_cq = no_send_cq;

	no_send_cq.send_cq = no_recv_cq.recv_cq = NULL;
	CHECK_NULL(try_qp(&no_send_cq), EINVAL);
	CHECK_NULL(try_qp(&no_recv_cq), EINVAL);
	CHECK_NULL(ibv_alloc_parent_domain(rig.context, &(struct ibv_parent_domain_init_attr){ 0 }), EINVAL);
	CHECK_NULL(ibv_reg_mr(rig.pd, NULL, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

CASE(optional_arguments)
{
	struct rig rig = RIG();
	struct ibv_device_attr_ex device;
	struct efadv_comp_cntr_init_attr unseen = {
		.flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
		.comp_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF, .dmabuf.fd = make_dmabuf(4096).fd },
	};
	struct ibv_comp_cntr *counter =
		MUST(efadv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }, &unseen, sizeof(unseen)));

	CHECK_EQ(ibv_read_comp_cntr(counter, NULL), EOPNOTSUPP);
	CHECK_OK(ibv_query_device_ex(rig.context, NULL, &device));
	CHECK_OK(ibv_modify_qp(rig.qp, NULL, 0));
	CHECK_OK(ibv_dealloc_pd(MUST(try_parent_domain(rig.pd, NULL))));
}

VARIANT_CASE(empty_lists, SHAPES)
{
	struct rig rig = RIG();
	struct ibv_send_wr send = rig_send_wr(&rig, 1, NULL, 0);

	CHECK_OK(ibv_post_send(rig.qp, NULL, NULL));
	CHECK_OK(ibv_post_recv(rig.qp, NULL, NULL));
	CHECK_EQ(ibv_poll_cq(rig.cq, 0, NULL), 0);
	CHECK_EQ(ibv_poll_cq(rig.cq, 8, NULL), 0);

	/* These wait for a receive, so none completes. */
	CHECK_OK(ibv_post_send(rig.qp, &send, NULL));
	send.send_flags |= IBV_SEND_INLINE;
	CHECK_OK(ibv_post_send(rig.qp, &send, NULL));
	ibv_wr_start(rig.qpx);
	for (int setter = 0; setter < 3; setter++) {
		ibv_wr_send(rig_wr(&rig, 2));
		rig_wr_address(&rig);
		if (setter == 0)
			ibv_wr_set_sge_list(rig.qpx, 0, NULL);
		else if (setter == 1)
			ibv_wr_set_inline_data_list(rig.qpx, 0, NULL);
		else
			ibv_wr_set_inline_data(rig.qpx, NULL, 0);
	}
	CHECK_OK(ibv_wr_complete(rig.qpx));
}

CASE(no_place_is_needed_for_the_gid_of_a_known_sender)
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 8);
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID };

	rig_replace_cq(&rig, MUST(efadv_create_cq(rig.context, &attr, &efa, sizeof(efa))));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 2));
	for (int completions = 0; completions < 2; completions++) {
		WAIT_UNTIL(!start_poll(rig.cqx));
		if (rig.cqx->wr_id == 1)
			CHECK_EQ(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(rig.cqx), NULL), -ENOENT);
		ibv_end_poll(rig.cqx);
	}
}
