// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Completion channels, arming and the CQ doorbell. */
#include "rig.h"

#include <fcntl.h>
#include <poll.h>

#define DOORBELL_ARM (1u << 31)
#define DOORBELL_SEQUENCE(events) (((events) & 3u) << 29)
/* A provider never sets these bits, so the value shows that it wrote nothing. */
#define DOORBELL_UNTOUCHED 0x00ff0000

static struct rig start_with_channel(void)
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, RIG_CQ_DEPTH);

	attr.channel = MUST(ibv_create_comp_channel(rig.context));
	attr.cq_context = rig.pd;
	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	return rig;
}

static bool has_event(const struct rig *rig)
{
	return poll(&(struct pollfd){ .fd = rig->cq->channel->fd, .events = POLLIN }, 1, 0) == 1;
}

static void take_event(struct rig *rig)
{
	struct ibv_cq *cq;
	void *cq_context;

	WAIT_UNTIL(has_event(rig));
	CHECK_OK(ibv_get_cq_event(rig->cq->channel, &cq, &cq_context));
	CHECK(cq == rig->cq && cq_context == rig->pd);
	ibv_ack_cq_events(cq, 1);
}

VARIANT_CASE(each_arming_gives_one_event, SHAPES)
{
	struct rig receiver = start_with_channel(), sender = rig_start(8);
	struct ibv_comp_channel *channel = receiver.cq->channel;

	sender.peer = receiver.qp->qp_num;
	/* There are enough rounds for the doorbell's sequence number to wrap. */
	for (uint64_t round = 0; round < 6; round++) {
		CHECK_OK(rig_recv(&receiver, round));
		CHECK_OK(ibv_req_notify_cq(receiver.cq, 0));
		CHECK(!has_event(&receiver));
		CHECK_OK(rig_send(&sender, round));
		take_event(&receiver);
		rig_expect(&receiver, round);
		rig_expect(&sender, round);
	}
	CHECK_EQ(ibv_destroy_comp_channel(channel), EBUSY);
	rig_destroy_qp(&receiver);
	rig_replace_cq(&receiver, make_cq(receiver.context, 8));
	CHECK_OK(ibv_destroy_comp_channel(channel));
	rig_close(&receiver);
	rig_close(&sender);
}

CASE(arming_carries_the_number_of_events_received)
{
	struct rig rig = start_with_channel();

	CHECK_OK(puppet_cq_attach(&rig.nic_cq, rig.cq, 1));
	rig.nic_cq.ring = NULL;
	for (uint32_t round = 0; round < 6; round++) {
		CHECK_OK(rig_recv(&rig, round));
		CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
		CHECK_OK(rig_send(&rig, round));
		take_event(&rig);
		rig_expect(&rig, round);
		rig_expect(&rig, round);
		CHECK_EQ(puppet_doorbell(rig.nic_cq.doorbell),
			 DOORBELL_SEQUENCE(round + 1) | 2 * (round + 1));
	}
}

CASE(a_plain_cq_can_have_a_channel)
{
	struct rig rig = rig_open();
	struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(rig.context));
	struct ibv_cq *cq;
	void *cq_context;

	rig.cq = MUST(ibv_create_cq(rig.context, 8, rig.pd, channel, 0));
	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
	CHECK_EQ(ibv_get_cq_event(channel, &cq, &cq_context), -1);
	CHECK_EQ(errno, EAGAIN);
	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 1));
	take_event(&rig);
	rig_expect(&rig, 1);
}

CASE(a_channel_needs_the_capability, "cq_notifications=false")
{
	struct ibv_context *context = open_device();
	struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(context));

	CHECK_NULL(ibv_create_cq(context, 8, NULL, channel, 0), EOPNOTSUPP);
	CHECK_OK(ibv_destroy_comp_channel(channel));
}

VARIANT_CASE(the_doorbell_counts_consumed_entries, PASSIVE SHAPES)
{
	struct rig rig = start_with_channel();
	uint32_t *doorbell = MUST(rig.nic_cq.doorbell);

	CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
	CHECK_EQ(*doorbell, DOORBELL_ARM);
	for (uint32_t count = 1; count <= 5; count++) {
		struct puppet_cqe cqe;

		CHECK_OK(rig_send(&rig, count));
		cqe = nic_take_send(&rig);
		puppet_write_cqe(&rig.nic_cq, count % rig.nic_cq.sub_cqs, &cqe);
		rig_expect(&rig, count);
		CHECK_EQ(*doorbell, count);
	}
	CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
	CHECK_EQ(*doorbell, DOORBELL_ARM | 5);

	*doorbell = DOORBELL_UNTOUCHED;
	CHECK_POLL(&rig, ENOENT);
	CHECK_EQ(ibv_req_notify_cq(rig.cq, 1), EOPNOTSUPP);
	CHECK_EQ(*doorbell, DOORBELL_UNTOUCHED);
}

VARIANT_CASE(stale_entries_are_counted_too, PASSIVE STALE_SHAPES)
{
	struct rig rig = start_with_channel();

	nic_write(&rig, (struct puppet_cqe){ .queue = PUPPET_RECV_QUEUE, .qp_num = rig.qp->qp_num + 1 });
	*rig.nic_cq.doorbell = DOORBELL_UNTOUCHED;
	CHECK_POLL(&rig, EINVAL);
	CHECK_EQ(*rig.nic_cq.doorbell, DOORBELL_UNTOUCHED);
	rig_completed_send(&rig, 1);
	rig_expect(&rig, 1);
	CHECK_EQ(*rig.nic_cq.doorbell, 2);
}

VARIANT_CASE(a_session_that_ends_after_enoent_writes_no_doorbell, PASSIVE SHAPES)
{
	struct rig rig = start_with_channel();
	uint32_t *doorbell = rig.nic_cq.doorbell;

	for (uint64_t wr_id = 0; wr_id < 3; wr_id++)
		rig_completed_send(&rig, wr_id);
	*doorbell = DOORBELL_UNTOUCHED;
	CHECK_OK(start_poll(rig.cqx));
	CHECK_OK(ibv_next_poll(rig.cqx));
	CHECK_EQ(*doorbell, DOORBELL_UNTOUCHED);
	ibv_end_poll(rig.cqx);
	CHECK_EQ(*doorbell, 2);

	*doorbell = DOORBELL_UNTOUCHED;
	CHECK_OK(start_poll(rig.cqx));
	CHECK_EQ(ibv_next_poll(rig.cqx), ENOENT);
	ibv_end_poll(rig.cqx);
	CHECK_EQ(*doorbell, DOORBELL_UNTOUCHED);
	CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
	CHECK_EQ(*doorbell, DOORBELL_ARM | 3);
}

CASE(the_count_wraps_at_16_bits, PASSIVE)
{
	struct rig rig = start_with_channel();

	for (uint32_t count = 1; count <= 0x10002; count++) {
		rig_completed_recv(&rig, count);
		rig_expect(&rig, count);
		CHECK_EQ(*rig.nic_cq.doorbell, count & 0xffff);
	}
}
