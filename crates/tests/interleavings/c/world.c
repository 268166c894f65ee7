// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "world.h"

enum { MAX_REQUESTS = 256, ROOMY_CQ_DEPTH = 64, SEND_BUFFER_ADDRESS_AT = 40, STATUS_FLUSHED = 1 };

/* Every byte of a wr_id counts, since a 64-bit id travels in two parts. */
#define FIRST_WR_ID 0xfedcba9876543200

struct world world;

static struct ibv_pd *pd;
static enum locking locking;
static unsigned int sub_cqs;
static bool tight;

static struct request {
	struct queue_pair *pair;
	unsigned int incarnation;
	uint32_t qp_num;
	enum side side;
	enum fate fate;
	bool accepted, taken, written, delivered;
	struct puppet_cqe cqe;
} requests[MAX_REQUESTS];
static size_t request_count;

static const char *const side_names[] = { "send", "receive" };

#define FAIL_REQUEST(request, text) \
	FAIL("%s %td of QP %u " text, side_names[(request)->side], (request) - requests, (request)->qp_num)

static struct request *find_request(uint64_t wr_id)
{
	if (wr_id - FIRST_WR_ID >= request_count)
		FAIL("no request has the id %#lx", wr_id);
	return &requests[wr_id - FIRST_WR_ID];
}

static bool is_live(const struct request *request)
{
	return request->incarnation == request->pair->incarnation;
}

uint64_t new_request(struct queue_pair *pair, enum side side, enum fate fate)
{
	CHECK(request_count < MAX_REQUESTS);
	requests[request_count] = (struct request){
		.pair = pair,
		.incarnation = pair->incarnation,
		.qp_num = pair->nic.qp_num,
		.side = side,
		.fate = fate,
	};
	return FIRST_WR_ID + request_count++;
}

uint64_t address_of(uint64_t wr_id)
{
	return ~wr_id;
}

void note_posted(uint64_t wr_id, int error)
{
	struct request *request = find_request(wr_id);

	request->accepted = !error;
	if (error && !request->pair->unsettled && !(error == ENOMEM && (tight || request->fate == STAYS_IN_FLIGHT)))
		FAIL("posting a %s gave errno %d", side_names[request->side], error);
}

int post_list(struct queue_pair *pair, enum side side, enum fate fate, unsigned int count)
{
	struct ibv_send_wr sends[count], *bad_send = sends + count;
	struct ibv_recv_wr recvs[count], *bad_recv = recvs + count;
	struct ibv_sge sges[count];

	for (unsigned int i = 0; i < count; i++) {
		uint64_t wr_id = new_request(pair, side, fate);
		bool last = i + 1 == count;

		sges[i] = (struct ibv_sge){ .addr = address_of(wr_id), .length = 8 };
		recvs[i] = (struct ibv_recv_wr){ wr_id, last ? NULL : &recvs[i + 1], &sges[i], 1 };
		sends[i] = (struct ibv_send_wr){
			.wr_id = wr_id,
			.next = last ? NULL : &sends[i + 1],
			.sg_list = &sges[i],
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
			.wr.ud.ah = world.ah,
		};
	}
	int error = side == SEND ? ibv_post_send(pair->qp, sends, &bad_send) :
				   ibv_post_recv(pair->qp, recvs, &bad_recv);
	unsigned int accepted = side == SEND ? bad_send - sends : bad_recv - recvs;

	for (unsigned int i = 0; i < count; i++)
		note_posted(sends[i].wr_id, i < accepted ? 0 : error);
	return error;
}

static void complete(struct request *request)
{
	request->written = true;
	puppet_write_cqe(&world.ring, tight ? 0 : (request - requests) % sub_cqs, &request->cqe);
}

static void take(uint64_t address, struct puppet_cqe cqe)
{
	struct request *request = find_request(address_of(address));

	if (request->taken)
		FAIL_REQUEST(request, "reached the NIC twice");
	request->taken = true;
	request->cqe = cqe;
	request->cqe.status = request->fate == IS_FLUSHED ? STATUS_FLUSHED : 0;
	if (request->fate != STAYS_IN_FLIGHT)
		complete(request);
}

void serve(struct queue_pair *pair)
{
	struct puppet_send send;
	struct puppet_recv recv;
	uint64_t address;

	if (pair->unsettled)
		return;
	while (puppet_take_send(&pair->nic, &send)) {
		CHECK(send.phase_ok);
		memcpy(&address, send.bytes + SEND_BUFFER_ADDRESS_AT, sizeof(address));
		take(address, puppet_send_cqe(&pair->nic, &send));
	}
	while (puppet_take_recv(&pair->nic, &recv))
		take(recv.descs[0].addr, puppet_recv_cqe(&pair->nic, &recv, 8));
}

void note_completion(const struct ibv_wc *wc)
{
	struct request *request = find_request(wc->wr_id);

	if (request->delivered)
		FAIL_REQUEST(request, "completed twice");
	if (!request->written)
		FAIL_REQUEST(request, "completed while still in flight");
	request->delivered = true;
	CHECK_EQ(wc->status, request->fate == IS_FLUSHED ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
	CHECK_EQ(wc->qp_num, request->qp_num);
	CHECK_EQ(wc->opcode, request->side == SEND ? IBV_WC_SEND : IBV_WC_RECV);
}

bool poll_once(int batch)
{
	struct ibv_wc wcs[batch];
	int polled = ibv_poll_cq(world.cq, batch, wcs);

	/* EINVAL is right for a stale entry. If it was a live one's, that request is missed later. */
	CHECK(polled >= 0 || polled == -EINVAL);
	for (int i = 0; i < polled; i++)
		note_completion(&wcs[i]);
	return !polled;
}

void world_check_completions(void)
{
	for (int polls = 0; !poll_once(DEPTH); polls++)
		CHECK(polls < MAX_REQUESTS);
	for (struct request *request = requests; request < requests + request_count; request++) {
		if (!is_live(request))
			continue;
		if (request->accepted && !request->taken)
			FAIL_REQUEST(request, "never reached the NIC");
		if (request->taken && !request->accepted)
			FAIL_REQUEST(request, "was refused, yet reached the NIC");
		if (request->written && !request->delivered)
			FAIL_REQUEST(request, "was lost: the NIC completed it, and no poll returned it");
	}
}

static bool is_in_flight(const struct request *request)
{
	return is_live(request) && request->taken && !request->written;
}

static void fill_queue(struct queue_pair *pair, enum side side)
{
	unsigned int in_flight = 0, room = 0;

	for (struct request *request = requests; request < requests + request_count; request++)
		in_flight += request->pair == pair && request->side == side && is_in_flight(request);
	while (room <= DEPTH && !post_list(pair, side, STAYS_IN_FLIGHT, 1))
		room++;
	if (in_flight + room != DEPTH)
		FAIL("the %s queue of QP %u, of depth %d and with %u in flight, took %u more",
		     side_names[side], pair->nic.qp_num, DEPTH, in_flight, room);
	serve(pair);
}

static struct queue_pair *const pairs[] = { &world.shared, &world.own[0], &world.own[1] };

void world_check_credit(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
		if (pairs[i]->qp) {
			fill_queue(pairs[i], SEND);
			fill_queue(pairs[i], RECV);
		}
	}
	/* If two of these shared a 16-bit id, one of them would now be lost. */
	for (struct request *request = requests; request < requests + request_count; request++) {
		if (is_in_flight(request)) {
			complete(request);
			poll_once(1);
		}
	}
	world_check_completions();
}

void create_qp(struct queue_pair *pair)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, world.cq, DEPTH, OPS_SEND);

	pair->qp = make_qp(&attr);
	CHECK(attr.cap.max_send_wr == DEPTH && attr.cap.max_recv_wr == DEPTH);
	CHECK_OK(puppet_qp_attach(&pair->nic, pair->qp));
}

void reset_qp(struct queue_pair *pair)
{
	pair->incarnation++;
	CHECK_OK(move_qp(pair->qp, IBV_QPS_RESET));
	puppet_qp_reset(&pair->nic);
	ready_qp(pair->qp);
}

void destroy_qp(struct queue_pair *pair)
{
	pair->incarnation++;
	CHECK_OK(ibv_destroy_qp(pair->qp));
	pair->qp = NULL;
}

void world_open(enum locking chosen)
{
	struct ibv_context *context = open_device();

	locking = chosen;
	sub_cqs = setting("sub_cqs");
	pd = MUST(ibv_alloc_pd(context));
	if (locking == THREAD_DOMAIN) {
		struct ibv_td *td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));

		pd = MUST(try_parent_domain(pd, td));
	}
	world.ah = make_ah(pd);

	/* A context keeps a few bytes for as many QPs as it has had at once, which no run should be charged for. */
	struct ibv_cq *cq = MUST(ibv_create_cq(context, DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, DEPTH, OPS_SEND);
	struct ibv_qp *qps[ARRAY_SIZE(pairs)];

	for (size_t i = 0; i < ARRAY_SIZE(qps); i++)
		qps[i] = make_qp(&attr);
	for (size_t i = 0; i < ARRAY_SIZE(qps); i++)
		CHECK_OK(ibv_destroy_qp(qps[i]));
	CHECK_OK(ibv_destroy_cq(cq));
}

void world_begin(bool is_tight)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = is_tight ? DEPTH : ROOMY_CQ_DEPTH,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | (locking == THREAD_DOMAIN ? IBV_CQ_INIT_ATTR_MASK_PD : 0),
		.flags = locking == SINGLE_THREADED_CQ ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0,
		.parent_domain = pd,
	};

	tight = is_tight;
	request_count = 0;
	world = (struct world){ .ah = world.ah, .cqx = MUST(ibv_create_cq_ex(pd->context, &attr)) };
	world.cq = ibv_cq_ex_to_cq(world.cqx);
	CHECK_OK(puppet_cq_attach(&world.ring, world.cq, sub_cqs));
}

void world_end(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		if (pairs[i]->qp)
			destroy_qp(pairs[i]);
	CHECK_OK(ibv_destroy_cq(world.cq));
}
