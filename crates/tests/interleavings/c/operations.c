// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "operations.h"

static void poll_one(void *own)
{
	(void)own;
	poll_once(1);
}

static void poll_batches(void *own)
{
	(void)own;
	while (!poll_once(3))
		;
}

/* Two sessions, so that one ends at an entry and one at the end of the CQ. */
static void poll_session(void *own)
{
	struct ibv_cq_ex *cq = world.cqx;

	(void)own;
	for (int session = 0; session < 2; session++) {
		int error;

		do
			error = start_poll(cq);
		while (error == EINVAL);
		if (error == ENOENT)
			continue;
		for (; error != ENOENT; error = ibv_next_poll(cq)) {
			if (error == EINVAL)
				continue;
			CHECK_OK(error);
			struct ibv_wc wc = read_wc(cq);

			note_completion(&wc);
			if (session == 0)
				break;
		}
		ibv_end_poll(cq);
	}
}

static void arm(void *own)
{
	(void)own;
	CHECK_OK(ibv_req_notify_cq(world.cq, 0));
}

/* A provider may have separate code for a lone request and for a list. */
static void post_lone_and_list(enum side side)
{
	post_list(&world.shared, side, COMPLETES, 1);
	serve(&world.shared);
	post_list(&world.shared, side, COMPLETES, 2);
	serve(&world.shared);
}

static void post_sends(void *own)
{
	(void)own;
	post_lone_and_list(SEND);
}

static void post_recvs(void *own)
{
	(void)own;
	post_lone_and_list(RECV);
}

static void run_send_session(unsigned int count, bool abort)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(world.shared.qp);
	uint64_t wr_ids[count];

	ibv_wr_start(qp);
	for (unsigned int i = 0; i < count; i++) {
		qp->wr_id = wr_ids[i] = new_request(&world.shared, SEND, COMPLETES);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, 0, address_of(wr_ids[i]), 8);
		ibv_wr_set_ud_addr(qp, world.ah, 0, 0);
	}
	if (abort) {
		ibv_wr_abort(qp);
		return;
	}
	int error = ibv_wr_complete(qp);

	for (unsigned int i = 0; i < count; i++)
		note_posted(wr_ids[i], error);
	serve(&world.shared);
}

static void send_session(void *own)
{
	(void)own;
	run_send_session(1, false);
	run_send_session(1, true);
	run_send_session(2, false);
}

static void use(struct queue_pair *pair)
{
	for (enum side side = SEND; side <= RECV; side++) {
		post_list(pair, side, COMPLETES, 1);
		post_list(pair, side, STAYS_IN_FLIGHT, 1);
	}
	serve(pair);
}

static void create(void *own)
{
	create_qp(own);
	use(own);
}

static void reset(void *own)
{
	reset_qp(own);
	use(own);
}

static void destroy(void *own)
{
	destroy_qp(own);
}

/* The device hands out the lowest free number, so the new QP gets one that a destroyed QP had. */
static void reuse_number(void *own)
{
	destroy_qp(own);
	create(own);
}

static void reset_shared(void *own)
{
	(void)own;
	reset_qp(&world.shared);
}

static void move_to_reset(void *own)
{
	(void)own;
	CHECK_OK(move_qp(world.shared.qp, IBV_QPS_RESET));
}

const struct operation_info operations[OPERATION_COUNT] = {
	[POLL_ONE] = { "ibv_poll_cq of one", POLLS, poll_one },
	[POLL_BATCHES] = { "ibv_poll_cq until empty", POLLS, poll_batches },
	[POLL_SESSION] = { "poll sessions", POLLS, poll_session },
	[ARM] = { "ibv_req_notify_cq", ARMS, arm },
	[POST_SEND] = { "ibv_post_send", POSTS, post_sends },
	[POST_RECV] = { "ibv_post_recv", POSTS, post_recvs },
	[SEND_SESSION] = { "send sessions", POSTS, send_session },
	[CREATE] = { "creating a QP", CONTROLS, create },
	[RESET] = { "resetting a QP", CONTROLS, reset },
	[DESTROY] = { "destroying a QP", CONTROLS, destroy },
	[REUSE_NUMBER] = { "reusing a QP's number", CONTROLS, reuse_number },
	[RESET_SHARED] = { "resetting the poster's QP", CONTROLS, reset_shared },
	[MOVE_TO_RESET] = { "moving a QP to RESET", CONTROLS, move_to_reset },
};
