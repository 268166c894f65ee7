// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Single-threaded calls that the C provider gets wrong. The `stock=` tag of each says how it fails. */
#include "rig.h"

CASE(zero_recv_sges_in_the_depth_query_mean_one, "stock=SIGFPE")
{
	struct ibv_context *context = open_device();
	struct efadv_rq_depth_attr attr = { 0 };

	trigger_fault();
	CHECK_EQ(efadv_get_max_rq_depth(context, &attr, sizeof(attr)), setting("max_rq_depth"));
}

CASE(zero_recv_sges_in_a_qp_mean_one, PASSIVE "stock=SIGFPE")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);

	attr.cap.max_recv_sge = 0;
	trigger_fault();
	rig_add_qp(&rig, attr, NULL);
	CHECK_EQ(rig.cap.max_recv_wr, 8);
	rig_check_recv_room(&rig, 0);
	rig_close(&rig);
}

CASE(zero_depths_mean_at_least_one, PASSIVE "shape=id64,id16 stock=wrong")
{
	struct rig rig = rig_open();

	trigger_fault();
	for (uint32_t sges = 2; sges < 2 + 4; sges++) {
		struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 0);

		attr.cap.max_recv_sge = sges % 4;
		rig_add_qp(&rig, attr, NULL);
		CHECK(rig.cap.max_recv_wr >= 1 && rig.cap.max_send_wr >= 1);
		rig_check_recv_room(&rig, 0);
		rig_check_send_room(&rig, 0);
		rig_destroy_qp(&rig);
	}
}

VARIANT_CASE(next_poll_again_after_enoent, PASSIVE SHAPES "stock=wrong")
{
	struct rig rig = rig_start(8);

	rig_completed_send(&rig, 1);
	CHECK_OK(rig_send(&rig, 2));
	struct puppet_cqe in_flight = nic_take_send(&rig);

	CHECK_OK(start_poll(rig.cqx));
	CHECK_EQ(ibv_next_poll(rig.cqx), ENOENT);
	trigger_fault();
	CHECK_EQ(ibv_next_poll(rig.cqx), ENOENT);
	CHECK_EQ(ibv_next_poll(rig.cqx), ENOENT);
	ibv_end_poll(rig.cqx);
	rig_check_send_room(&rig, 1);
	nic_write(&rig, in_flight);
	rig_expect(&rig, 2);
}

#if RDMA_CORE_RELEASE >= 59
CASE(arming_a_cq_without_a_doorbell, "stock=SIGSEGV")
{
	struct dmabuf buffer = make_dmabuf(65536);
	struct ibv_cq_ex *cq = MUST(try_dmabuf_cq(open_device(), 8, buffer.fd, 0, 65536, buffer.memory));

	trigger_fault();
	CHECK_EQ(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0), EOPNOTSUPP);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}

CASE(polling_a_cq_without_a_cpu_mapping, ID64_SHAPES "stock=SIGSEGV")
{
	struct ibv_cq_ex *cq = MUST(try_dmabuf_cq(open_device(), 8, make_dmabuf(65536).fd, 0, 65536, NULL));

	trigger_fault();
	CHECK_EQ(ibv_poll_cq(ibv_cq_ex_to_cq(cq), 1, &(struct ibv_wc){ 0 }), -EOPNOTSUPP);
	CHECK_EQ(start_poll(cq), EOPNOTSUPP);
	ibv_end_poll(cq);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}
#endif

VARIANT_CASE(posting_after_reset_is_as_on_a_new_qp, PASSIVE SHAPES "stock=wrong")
{
	struct rig rig = rig_start(8);

	/* Before the reset, the ring makes an odd number of laps, ids return out of order, and some stay in flight. */
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
	for (int i = 0; i < 3; i++) {
		CHECK_OK(rig_send(&rig, 90));
		CHECK_OK(rig_recv(&rig, 91));
	}
	nic_write(&rig, nic_take_recv(&rig));
	rig_expect(&rig, 91);
	trigger_fault();
	rig_reset_qp(&rig);
	for (int lap = 0; lap < 2; lap++) {
		rig_check_send_room(&rig, 0);
		rig_check_recv_room(&rig, 0);
	}
}

VARIANT_CASE(a_receive_without_sges_is_one_empty_descriptor, PASSIVE "stock=wrong")
{
	struct rig rig = rig_start(8);
	struct ibv_recv_wr *bad, wr = { .wr_id = 7 };
	struct puppet_recv recv;

	memset(rig.nic.rq.ring, 0xee, 16);
	trigger_fault();
	CHECK_OK(ibv_post_recv(rig.qp, &wr, &bad));
	CHECK_EQ(puppet_pending(&rig.nic.rq), 1);
	CHECK(puppet_take_recv(&rig.nic, &recv));
	CHECK(!recv.descs[0].addr && !recv.descs[0].length);
	CHECK_EQ(recv.descs[0].lkey_ctrl, PUPPET_RECV_FIRST | PUPPET_RECV_LAST);
	nic_write(&rig, puppet_recv_cqe(&rig.nic, &recv, 0));
	rig_expect(&rig, 7);
	rig_check_recv_room(&rig, 0);
}

CASE(efadv_create_cq_sets_the_channel_and_context, "stock=wrong")
{
	struct ibv_context *context = open_device();
	struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(context));
	struct ibv_cq_init_attr_ex attr = { .cqe = 8, .cq_context = &attr, .channel = channel };
	struct efadv_cq_init_attr efa_attr = { 0 };
	struct ibv_cq_ex *cq = MUST(efadv_create_cq(context, &attr, &efa_attr, sizeof(efa_attr)));

	trigger_fault();
	CHECK(cq->channel == channel && cq->cq_context == &attr);
	CHECK_EQ(ibv_destroy_comp_channel(channel), EBUSY);
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
	CHECK_OK(ibv_destroy_comp_channel(channel));
}

VARIANT_CASE(a_poll_inside_an_aborted_session_keeps_ids_unique, PASSIVE ID16_SHAPES "stock=wrong")
{
	if (!variant.thread_domain)
		return;
	struct rig rig = rig_start(8);

	rig_completed_send(&rig, 1);
	trigger_fault();
	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 2);
	rig_expect(&rig, 1);
	ibv_wr_abort(rig.qpx);
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(polling_a_send_inside_a_send_session, PASSIVE SHAPES "stock=spins")
{
	struct rig rig = rig_start(8);

	for (uint64_t wr_id = 0; wr_id < 7; wr_id++)
		rig_completed_send(&rig, wr_id);
	trigger_fault();
	ibv_wr_start(rig.qpx);
	/* Each poll makes room for the session's next request. */
	for (uint64_t wr_id = 0; wr_id < 7; wr_id++) {
		rig_wr_send(&rig, 10 + wr_id);
		rig_expect(&rig, wr_id);
	}
	CHECK_OK(ibv_wr_complete(rig.qpx));
	for (uint64_t wr_id = 10; wr_id < 17; wr_id++) {
		nic_write(&rig, nic_take_send(&rig));
		rig_expect(&rig, wr_id);
	}
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(destroying_a_qp_inside_a_poll_session, PASSIVE SHAPES "stock=spins")
{
	struct rig rig = rig_start(8);

	for (int polls_on = 0; polls_on < 2; polls_on++) {
		rig_completed_send(&rig, 1);
		rig_completed_recv(&rig, 2);
		CHECK_OK(start_poll(rig.cqx));
		trigger_fault();
		rig_destroy_qp(&rig);
		/* The new QP is likely to get the old one's memory and its number. */
		rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
		CHECK_EQ(read_wc(rig.cqx).wr_id, 1);
		if (polls_on)
			CHECK_EQ(ibv_next_poll(rig.cqx), EINVAL);
		ibv_end_poll(rig.cqx);
		CHECK_POLL(&rig, polls_on ? ENOENT : EINVAL);
		rig_check_send_room(&rig, 0);
		rig_check_recv_room(&rig, 0);
	}
	rig_close(&rig);
}

CASE(a_failed_qp_creation_leaves_the_caps, "max_qp=1 stock=wrong")
{
	struct rig rig = rig_start(8);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 5);
	const struct ibv_qp_cap asked = attr.cap;

	trigger_fault();
	CHECK_NULL(try_qp(&attr), ENOMEM);
	CHECK(!memcmp(&attr.cap, &asked, sizeof(asked)));
}

CASE(a_failed_cq_creation_leaves_the_depth, "max_cq=1 stock=wrong")
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 5);

	trigger_fault();
	CHECK_NULL(ibv_create_cq_ex(rig.context, &attr), ENOMEM);
	CHECK_EQ(attr.cqe, 5);
}

CASE(a_post_of_no_receives_rings_no_doorbell, PASSIVE "stock=wrong")
{
	enum { UNTOUCHED = 0x5a5a5a5a };
	struct rig rig = rig_start(8);
	struct ibv_recv_wr *bad, recv = { .num_sge = 100 };

	*rig.nic.rq.doorbell = UNTOUCHED;
	CHECK_EQ(ibv_post_recv(rig.qp, &recv, &bad), EINVAL);
	trigger_fault();
	CHECK_EQ(puppet_doorbell(rig.nic.rq.doorbell), UNTOUCHED);
}

CASE(a_batch_limit_below_one_wide_wqe, PASSIVE "max_tx_batch=1 stock=wrong")
{
	variant.extended = true;
	struct rig rig = rig_start(8);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);
	struct efadv_qp_init_attr efa_attr = { .flags = EFADV_QP_FLAGS_INLINE_WRITE };
	struct efadv_device_attr device;

	rig_check_send_room(&rig, 0);
	trigger_fault();
	CHECK_NULL(efadv_create_qp_ex(rig.context, &attr, &efa_attr, sizeof(efa_attr)), EINVAL);
	attr.cap.max_inline_data = 33;
	CHECK_NULL(try_qp(&attr), EINVAL);
	CHECK_OK(efadv_query_device(rig.context, &device, sizeof(device)));
	CHECK_EQ(device.inline_buf_size_ex, 32);
}

CASE(a_least_depth_of_one, PASSIVE "min_sq_wr=1 stock=wrong")
{
	variant.extended = true;
	struct rig rig = rig_start(1);

	trigger_fault();
	rig_check_send_room(&rig, 0);
	CHECK_EQ(rig.cap.max_send_wr, 2);
	CHECK_EQ(rig.nic.sq.max_batch, 1);
}

CASE(the_pd_mask_bit_with_a_null_domain_is_einval, "stock=SIGSEGV")
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 8, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD };
	struct ibv_qp_init_attr_ex attr = qp_attr(NULL, rig.cq, 8, OPS_SEND);
	struct efadv_qp_init_attr efa_attr = { 0 };

	trigger_fault();
	CHECK_NULL(ibv_create_cq_ex(rig.context, &cq_attr), EINVAL);
	CHECK_NULL(efadv_create_qp_ex(rig.context, &attr, &efa_attr, sizeof(efa_attr)), EINVAL);
}

CASE(a_negative_num_sge_is_einval, PASSIVE "stock=SIGSEGV")
{
	struct rig rig = rig_start(8);
	struct ibv_sge sge = sge_at(rig.mr, 0, 8);
	struct ibv_send_wr send = rig_send_wr(&rig, 1, &sge, -1);
	struct ibv_recv_wr *bad, recv = { .sg_list = &sge, .num_sge = -1 };

	trigger_fault();
	CHECK_EQ(ibv_post_recv(rig.qp, &recv, &bad), EINVAL);
	CHECK_EQ(rig_post(&rig, &send), EINVAL);
	send.send_flags |= IBV_SEND_INLINE;
	CHECK_EQ(rig_post(&rig, &send), EINVAL);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

VARIANT_CASE(a_null_address_handle_is_einval, PASSIVE "stock=SIGSEGV")
{
	struct rig rig = rig_start(8), lost = rig;

	lost.ah = NULL;
	trigger_fault();
	CHECK_EQ(rig_send(&lost, 1), EINVAL);
	rig_check_send_room(&rig, 0);
}

CASE(a_kernel_without_ah_udata_sets_errno, "ah_udata=false stock=wrong")
{
	struct ibv_device **devices = MUST(ibv_get_device_list(NULL));

	check_provider();
	trigger_fault();
	CHECK_NULL(ibv_open_device(devices[0]), EOPNOTSUPP);
}

CASE(a_parent_domain_may_go_before_its_mrs_and_ahs)
{
	struct rig rig = rig_open();
	struct ibv_pd *base = MUST(ibv_alloc_pd(rig.context));
	struct ibv_td *td = MUST(ibv_alloc_td(rig.context, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_pd *parent = MUST(try_parent_domain(base, td));
	struct ibv_mr *mr = make_mr(parent, 64, 0);
	struct ibv_mr *dmabuf_mr = MUST(ibv_reg_dmabuf_mr(parent, 0, 4096, 0, make_dmabuf(4096).fd, 0));
	struct ibv_ah *ah = make_ah(parent);

	CHECK_OK(ibv_dealloc_pd(parent));
	CHECK_OK(ibv_dealloc_td(td));
	CHECK_EQ(ibv_dealloc_pd(base), EBUSY);
	free_mr(mr);
	CHECK_OK(ibv_dereg_mr(dmabuf_mr));
	CHECK_OK(ibv_destroy_ah(ah));
	CHECK_OK(ibv_dealloc_pd(base));
	rig_close(&rig);
}
