// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The send queue's rules: what it refuses, its room, rollback and doorbells. */
#include "spy.h"

#include <sys/mman.h>

static void check_nothing_posted(struct rig *rig)
{
	CHECK_EQ(puppet_pending(&rig->nic.sq), 0);
	rig_check_send_room(rig, 0);
}

VARIANT_CASE(a_full_queue_is_enomem_at_the_reported_depth, PASSIVE SHAPES)
{
	struct rig rig = rig_start(13);

	CHECK_EQ(rig.cap.max_send_wr, 16);
	rig_check_send_room(&rig, 0);
	/* A slot is free when its completion has been polled, not when it has been written. */
	for (uint64_t wr_id = 0; wr_id < 16; wr_id++)
		rig_completed_send(&rig, wr_id);
	for (uint64_t wr_id = 0; wr_id < 40; wr_id++) {
		CHECK_EQ(rig_send(&rig, 99), ENOMEM);
		rig_expect(&rig, wr_id);
		rig_completed_send(&rig, wr_id + 16);
	}
	rig_close(&rig);
}

VARIANT_CASE(a_queue_of_one, PASSIVE "request_id_64=true,false")
{
	struct rig rig = rig_start(1);

	for (int lap = 0; lap < 3; lap++) {
		rig_check_send_room(&rig, 0);
		rig_check_recv_room(&rig, 0);
	}
	rig_close(&rig);
}

VARIANT_CASE(only_some_states_can_post, PASSIVE)
{
	const enum ibv_qp_state path[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR,
					   IBV_QPS_RTS,	  IBV_QPS_SQD,	IBV_QPS_ERR };
	struct rig rig = rig_open();

	rig_create_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	for (size_t i = 0; i < ARRAY_SIZE(path); i++) {
		CHECK_OK(move_qp(rig.qp, path[i]));
		CHECK_EQ(rig_send(&rig, i), path[i] == IBV_QPS_RTS || path[i] == IBV_QPS_SQD ? 0 : EINVAL);
		CHECK_EQ(rig_recv(&rig, i), path[i] == IBV_QPS_RESET || path[i] == IBV_QPS_ERR ? EINVAL : 0);
	}
	CHECK_EQ(puppet_pending(&rig.nic.sq), 2);
	CHECK_EQ(puppet_pending(&rig.nic.rq), 4);
}

VARIANT_CASE(the_state_is_the_one_in_the_public_struct, PASSIVE)
{
	struct rig rig = rig_start(8);

	/* ibv_query_qp writes the state like this when the device has moved the QP. */
	rig.qp->state = IBV_QPS_ERR;
	CHECK_EQ(rig_send(&rig, 1), EINVAL);
	CHECK_EQ(rig_recv(&rig, 1), EINVAL);
	CHECK_OK(ibv_query_qp(rig.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE,
			      &(struct ibv_qp_init_attr){ 0 }));
	check_nothing_posted(&rig);
}

VARIANT_CASE(unsignalled_sends_and_other_flags_are_einval, PASSIVE "with_sig_all=false,true")
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);

	attr.sq_sig_all = setting("with_sig_all");
	rig_add_qp(&rig, attr, NULL);
	struct ibv_send_wr wr = rig_send_wr(&rig, 1, NULL, 0);

	for (unsigned int bit = 1; bit; bit <<= 1) {
		wr.send_flags = IBV_SEND_SIGNALED | bit;
		if (bit != IBV_SEND_SIGNALED && bit != IBV_SEND_INLINE)
			CHECK_EQ(rig_post(&rig, &wr), EINVAL);
	}
	check_nothing_posted(&rig);
	wr.send_flags = 0;
	CHECK_EQ(rig_post(&rig, &wr), attr.sq_sig_all ? 0 : EINVAL);
	wr.send_flags = IBV_SEND_INLINE;
	CHECK_EQ(rig_post(&rig, &wr), attr.sq_sig_all ? 0 : EINVAL);
	CHECK_EQ(puppet_pending(&rig.nic.sq), attr.sq_sig_all ? 2 : 0);
}

CASE(post_send_takes_no_rdma, PASSIVE)
{
	struct rig rig = rig_start(8);
	struct ibv_send_wr wr = rig_send_wr(&rig, 1, NULL, 0);

	for (wr.opcode = 0; wr.opcode < 20; wr.opcode++)
		if (wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM)
			CHECK_EQ(rig_post(&rig, &wr), EINVAL);
	check_nothing_posted(&rig);
}

VARIANT_CASE(the_qps_own_caps_limit_a_request, PASSIVE ID16_SHAPES)
{
	struct rig rig = rig_open();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 8);
	uint32_t limit = attr.cap.max_inline_data -= 5;

	attr.cap.max_send_sge = 1;
	rig_add_qp(&rig, attr, NULL);
	struct ibv_sge sges[] = { sge_at(rig.mr, 0, limit), sge_at(rig.mr, 0, 1) };
	struct ibv_send_wr wr = rig_send_wr(&rig, 1, sges, 2);

	CHECK_EQ(rig_post(&rig, &wr), EINVAL);
	wr.send_flags |= IBV_SEND_INLINE;
	CHECK_EQ(rig_post(&rig, &wr), EINVAL);
	/* These lengths add up to a small number if the sum is kept in 32 bits. */
	sges[1].length = UINT32_MAX;
	CHECK_EQ(rig_post(&rig, &wr), EINVAL);
	for (size_t length = limit + 1; length < 1ull << 33; length += 1ull << 32) {
		ibv_wr_start(rig.qpx);
		ibv_wr_send(rig_wr(&rig, 1));
		ibv_wr_set_inline_data(rig.qpx, rig.memory, length);
		CHECK_EQ(ibv_wr_complete(rig.qpx), EINVAL);
	}
	check_nothing_posted(&rig);

	wr.num_sge = 1;
	CHECK_OK(rig_post(&rig, &wr));
	wr.send_flags = IBV_SEND_SIGNALED;
	CHECK_OK(rig_post(&rig, &wr));
}

VARIANT_CASE(rdma_takes_one_sge_and_inline_data_only_on_request, PASSIVE ID16_SHAPES)
{
	enum { TWO_SGES, INLINE, INLINE_LIST, SETTERS };
	struct rig rig = rig_start(8);
	struct ibv_sge sges[] = { sge_at(rig.mr, 0, 1), sge_at(rig.mr, 0, 1) };

	for (int round = 0; round < 3 * SETTERS; round++) {
		bool is_read = round % 3 == 0;

		/* A read has nowhere to put inline data, even on a QP for inline writes. */
		rig_destroy_qp(&rig);
		rig_add_qp(&rig, rig_qp_attr(&rig, 8), &(struct efadv_qp_init_attr){
			.flags = is_read && variant.wqe128 ? EFADV_QP_FLAGS_INLINE_WRITE : 0 });
		ibv_wr_start(rig_wr(&rig, 1));
		if (is_read)
			ibv_wr_rdma_read(rig.qpx, 0, 0);
		else if (round % 3 == 1)
			ibv_wr_rdma_write(rig.qpx, 0, 0);
		else
			ibv_wr_rdma_write_imm(rig.qpx, 0, 0, 0);
		if (round / 3 == TWO_SGES)
			ibv_wr_set_sge_list(rig.qpx, 2, sges);
		else if (round / 3 == INLINE)
			ibv_wr_set_inline_data(rig.qpx, rig.memory, 0);
		else
			ibv_wr_set_inline_data_list(rig.qpx, 1, &(struct ibv_data_buf){ rig.memory, 1 });
		CHECK_EQ(ibv_wr_complete(rig.qpx), EINVAL);
		check_nothing_posted(&rig);
	}
}

VARIANT_CASE(a_chain_is_posted_up_to_its_bad_request, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);
	struct ibv_send_wr wrs[10], *bad;

	for (size_t i = 0; i < ARRAY_SIZE(wrs); i++) {
		wrs[i] = rig_send_wr(&rig, i, NULL, 0);
		wrs[i].next = i + 1 < ARRAY_SIZE(wrs) ? &wrs[i + 1] : NULL;
	}
	wrs[2].send_flags = 0;
	CHECK_EQ(ibv_post_send(rig.qp, wrs, &bad), EINVAL);
	CHECK(bad == &wrs[2]);
	CHECK_EQ(puppet_pending(&rig.nic.sq), 2);
	CHECK_EQ(ibv_post_send(rig.qp, &wrs[3], &bad), ENOMEM);
	CHECK(bad == &wrs[9]);

	/* Bad flags are noticed before a full queue, and a bad opcode after. */
	CHECK_EQ(ibv_post_send(rig.qp, &wrs[2], &bad), EINVAL);
	wrs[9].opcode = IBV_WR_RDMA_WRITE;
	CHECK_EQ(ibv_post_send(rig.qp, &wrs[9], &bad), ENOMEM);
	CHECK_OK(ibv_post_send(rig.qp, NULL, &bad));

	CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, 0), 8);
	for (uint64_t wr_id = 0; wr_id < 9; wr_id += wr_id == 1 ? 2 : 1)
		rig_expect(&rig, wr_id);
}

VARIANT_CASE(a_failed_or_aborted_session_posts_nothing, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	/* Each round starts one slot later, so that some batches cross the ring's end. */
	for (int round = 0; round < 10; round++) {
		uint8_t before[8 * 128];
		size_t ring_bytes = 8 * rig.nic.sq.entry_size;

		memcpy(before, rig.nic.sq.ring, ring_bytes);
		ibv_wr_start(rig.qpx);
		for (int i = 0; i < 9; i++)
			rig_wr_send(&rig, i);
		CHECK_EQ(ibv_wr_complete(rig.qpx), ENOMEM);

		ibv_wr_start(rig.qpx);
		for (int i = 0; i < 5; i++)
			rig_wr_send(&rig, i);
		ibv_wr_abort(rig.qpx);

		/* The first error is the one reported, whatever follows it. */
		ibv_wr_start(rig.qpx);
		rig_wr_send(&rig, 0);
		ibv_wr_set_inline_data(rig.qpx, rig.memory, 81);
		for (int i = 0; i < 9; i++)
			rig_wr_send(&rig, i);
		CHECK_EQ(ibv_wr_complete(rig.qpx), EINVAL);

		ibv_wr_start(rig.qpx);
		CHECK_OK(ibv_wr_complete(rig.qpx));

		CHECK(!memcmp(before, rig.nic.sq.ring, ring_bytes));
		check_nothing_posted(&rig);
		rig_completed_send(&rig, 7);
		rig_expect(&rig, 7);
	}
}

VARIANT_CASE(setters_after_a_refused_builder_change_nothing, PASSIVE)
{
	struct rig rig = rig_open();
	struct ibv_sge sges[3] = { 0 };

	rig_add_qp(&rig, rig_qp_attr(&rig, 8),
		   &(struct efadv_qp_init_attr){ .wr_flags = EFADV_WR_EX_WITH_PROCESSING_HINTS });
	CHECK_OK(rig_send_batch(&rig, 0, 8));
	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 8);
	ibv_wr_set_sge_list(rig.qpx, 3, sges);
	ibv_wr_set_inline_data(rig.qpx, rig.memory, 81);
	ibv_wr_set_inline_data_list(rig.qpx, 1, &(struct ibv_data_buf){ rig.memory, 81 });
	efadv_wr_set_processing_hints(efadv_qp_from_ibv_qp_ex(rig.qpx), 1);
	CHECK_EQ(ibv_wr_complete(rig.qpx), ENOMEM);
	CHECK_EQ(puppet_pending(&rig.nic.sq), 8);
}

VARIANT_CASE(the_buffers_of_a_refused_request_are_not_read, PASSIVE SHAPES)
{
	void *nowhere = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct rig rig = rig_start(8);
	struct ibv_send_wr *bad_send, send = rig_send_wr(&rig, 8, nowhere, 3);
	struct ibv_recv_wr *bad_recv, recv = { .sg_list = nowhere, .num_sge = 3 };

	CHECK_EQ(ibv_post_send(rig.qp, &send, &bad_send), EINVAL);
	CHECK_EQ(ibv_post_recv(rig.qp, &recv, &bad_recv), EINVAL);

	for (int i = 0; i < 8; i++) {
		CHECK_OK(rig_send(&rig, i));
		CHECK_OK(rig_recv(&rig, i));
	}
	send.num_sge = recv.num_sge = 1;
	CHECK_EQ(ibv_post_send(rig.qp, &send, &bad_send), ENOMEM);
	CHECK_EQ(ibv_post_recv(rig.qp, &recv, &bad_recv), ENOMEM);

	ibv_wr_start(rig.qpx);
	ibv_wr_send(rig_wr(&rig, 8));
	ibv_wr_set_ud_addr(rig.qpx, NULL, 0, 0);
	ibv_wr_set_sge_list(rig.qpx, 1, nowhere);
	ibv_wr_set_inline_data(rig.qpx, nowhere, 8);
	ibv_wr_set_inline_data_list(rig.qpx, 1, nowhere);
	CHECK_EQ(ibv_wr_complete(rig.qpx), ENOMEM);
}

VARIANT_CASE(null_is_taken_where_nothing_is_read_or_written, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);
	struct ibv_sge sge = sge_at(rig.mr, 0, 8);
	struct ibv_send_wr send = rig_send_wr(&rig, 1, NULL, 0);

	CHECK_OK(ibv_post_send(rig.qp, NULL, NULL));
	CHECK_OK(ibv_post_recv(rig.qp, NULL, NULL));
	CHECK_OK(ibv_post_recv(rig.qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }, NULL));
	CHECK_OK(ibv_post_send(rig.qp, &send, NULL));
	send.send_flags |= IBV_SEND_INLINE;
	CHECK_OK(ibv_post_send(rig.qp, &send, NULL));

	ibv_wr_start(rig.qpx);
	for (int setter = 0; setter < 3; setter++) {
		ibv_wr_send(rig_wr(&rig, 1));
		rig_wr_address(&rig);
		if (setter == 0)
			ibv_wr_set_sge_list(rig.qpx, 0, NULL);
		else if (setter == 1)
			ibv_wr_set_inline_data(rig.qpx, NULL, 0);
		else
			ibv_wr_set_inline_data_list(rig.qpx, 0, NULL);
	}
	CHECK_OK(ibv_wr_complete(rig.qpx));

	CHECK_EQ(ibv_poll_cq(rig.cq, 1, NULL), 0);
	CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, 0), 5);
	CHECK_EQ(ibv_poll_cq(rig.cq, 0, NULL), 0);
	for (int i = 0; i < 5; i++)
		rig_expect(&rig, 1);
}

CASE(in_a_thread_domain_a_second_complete_posts_nothing, PASSIVE SHAPES)
{
	variant = (struct variant){ .thread_domain = true, .extended = true };
	struct rig rig = rig_start(8);

	CHECK_OK(rig_send_batch(&rig, 1, 2));
	CHECK_OK(ibv_wr_complete(rig.qpx));
	CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, 0), 2);
	rig_expect(&rig, 1);
	rig_expect(&rig, 2);
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(both_interfaces_share_one_queue, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	for (uint64_t wr_id = 0; wr_id < 40; wr_id++) {
		variant.extended = wr_id % 3;
		if (wr_id >= 8) {
			CHECK_EQ(rig_send(&rig, 99), ENOMEM);
			rig_expect(&rig, wr_id - 8);
		}
		rig_completed_send(&rig, wr_id);
	}
}

VARIANT_CASE(doorbells_keep_to_the_batch_limit, PASSIVE SHAPES)
{
	struct rig rig = rig_start(32);
	const uint32_t counts[] = { 1, 32, 2, 4, 5, 31, 16, 17, 32 }, limit = rig.nic.sq.max_batch;
	uint32_t posted = 0;

	for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
		const uint32_t *values;

		watch_send_doorbell(&rig.nic.sq);
		CHECK_OK(rig_send_batch(&rig, posted, counts[i]));
		unsigned int rings = doorbells_seen(&values);

		CHECK_EQ(rings, (counts[i] + limit - 1) / limit);
		for (unsigned int ring = 1; ring <= rings; ring++)
			CHECK_EQ(values[ring - 1], posted + (ring < rings ? ring * limit : counts[i]));
		for (uint32_t j = 0; j < counts[i]; j++) {
			nic_write(&rig, nic_take_send(&rig));
			rig_expect(&rig, posted++);
		}
	}
}

CASE(no_doorbell_announces_a_whole_ring, PASSIVE "min_sq_wr=8 max_tx_batch=0")
{
	struct rig rig = rig_start(8);
	const uint32_t *values;

	watch_send_doorbell(&rig.nic.sq);
	CHECK_OK(rig_send_batch(&rig, 0, 8));
	CHECK_EQ(doorbells_seen(&values), 2);
	CHECK(values[0] == 7 && values[1] == 8);
}

CASE(counts_wrap_at_16_bits, PASSIVE "shape=id64,id16")
{
	struct rig rig = rig_start(8);

	for (uint64_t posted = 0; posted < 0x10020; posted += 7) {
		variant.extended = posted % 2;
		CHECK_OK(rig_send_batch(&rig, posted, 7));
		CHECK_EQ(*rig.nic.sq.doorbell, (posted + 7) & 0xffff);
		for (uint64_t i = 0; i < 7; i++) {
			nic_write(&rig, nic_take_send(&rig));
			rig_expect(&rig, posted + i);
		}
	}
	rig_check_send_room(&rig, 0);
}

VARIANT_CASE(the_public_fields_belong_to_the_application, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 1);
	rig.qpx->comp_mask = rig.qpx->wr_id = UINT64_MAX;
	CHECK_OK(ibv_wr_complete(rig.qpx));
	CHECK_EQ(rig.qpx->wr_flags, IBV_SEND_SIGNALED);
	CHECK_EQ(rig.qpx->wr_id, UINT64_MAX);
	nic_write(&rig, nic_take_send(&rig));
	rig_completed_send(&rig, 2);

	CHECK_OK(start_poll(rig.cqx));
	CHECK_EQ(rig.cqx->wr_id, 1);
	rig.cqx->wr_id = rig.cqx->comp_mask = rig.cqx->status = 77;
	CHECK_EQ(ibv_wc_read_vendor_err(rig.cqx), 0);
	CHECK_OK(ibv_next_poll(rig.cqx));
	CHECK(rig.cqx->wr_id == 2 && rig.cqx->status == IBV_WC_SUCCESS);
	ibv_end_poll(rig.cqx);

	rig.cqx->start_poll = NULL;
	rig.cqx->next_poll = NULL;
	rig.cqx->read_opcode = NULL;
	rig.qpx->wr_start = rig.qpx->wr_send = NULL;
	variant.extended = false;
	rig_check_send_room(&rig, 0);
	rig_close(&rig);
}

CASE(nothing_touches_a_send_ring_or_doorbell_unasked, PASSIVE SHAPES)
{
	struct rig rig = rig_open();
	struct efadv_wq_attr sq, rq;

	rig_create_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	protect(rig.nic.sq.ring, 8 * 64, PROT_NONE);
	protect(rig.nic.rq.ring, 16 * 16, PROT_NONE);
	protect(rig.nic.sq.doorbell, 4, PROT_NONE);
	protect(rig.nic.rq.doorbell, 4, PROT_NONE);
	ready_qp(rig.qp);
	CHECK_OK(efadv_query_qp_wqs(rig.qp, &sq, &rq, sizeof(sq)));
	CHECK_POLL(&rig, ENOENT);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_RESET));
	rig_close(&rig);
}

CASE(destroy_works_after_the_application_drove_the_rings, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);

	/* The CQ wraps several times with completions of requests that the provider never saw. */
	for (uint32_t i = 0; i < 3 * RIG_CQ_DEPTH + 5; i++)
		nic_write(&rig, (struct puppet_cqe){ .queue = 1 + i % 2, .req_id = i * 0x10101,
						     .qp_num = rig.qp->qp_num });
	rig_reset_qp(&rig);
	rig_close(&rig);
}

static void start_session(struct rig *rig, unsigned int count)
{
	ibv_wr_start(rig->qpx);
	for (unsigned int i = 0; i < count; i++)
		rig_wr_send(rig, 7);
}

VARIANT_CASE(a_session_that_spans_a_reset_posts_only_if_the_qp_is_ready_again, PASSIVE SHAPES "stock=undefined")
{
	struct rig rig = rig_start(8);

	for (unsigned int count = 0; count <= 2; count++) {
		start_session(&rig, count);
		CHECK_OK(move_qp(rig.qp, IBV_QPS_RESET));
		CHECK_EQ(ibv_wr_complete(rig.qpx), count ? EINVAL : 0);
		CHECK_EQ(puppet_pending(&rig.nic.sq), 0);
		ready_qp(rig.qp);
	}
	CHECK_OK(rig_send_batch(&rig, 1, 2));
	start_session(&rig, 1);
	rig_reset_qp(&rig);
	CHECK_OK(ibv_wr_complete(rig.qpx));
	CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, 0), 1);
	rig_expect(&rig, 7);

	/* Any other move leaves the requests to the device. */
	start_session(&rig, 3);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_ERR));
	CHECK_OK(ibv_wr_complete(rig.qpx));
	CHECK_EQ(puppet_pending(&rig.nic.sq), 3);
	rig_reset_qp(&rig);
	rig_check_send_room(&rig, 0);
}
