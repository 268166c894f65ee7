// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Absurd numbers in the kernel's replies. The provider may refuse them, with errno set; whatever
 * it accepts must work. This kernel grants any CQ or QP, so that no refusal of its own can hide
 * what the provider does with the lie.
 */
#include <rdma/ib_user_verbs.h>

#include "lies.h"
#include "mappings.h"
#include "tap.h"

enum { CQ_DEPTH_IN = 1, CQ_DEPTH_OUT = 6, QP_CAPS_IN = 8, QP_CAPS_OUT = 13, QP_NUMBER_OUT = 14 };
enum { MAX_LIES = 4, RANDOM_TRIALS_PER_ROUND = 8, CQE_BYTES = 32 };

#define CORE_FIELD(name) \
	{ #name, QUERY_DEVICE_EX, CORE_OUT, offsetof(struct ib_uverbs_query_device_resp, name), 4 }

/* The offsets are those of the kernel's efa-abi.h. */
static const struct field {
	const char *name;
	enum command_id command;
	uint16_t attribute, offset, width;
} fields[] = {
	{ "cmds_supp_udata_mask", GET_CONTEXT, DRIVER_OUT, 4, 4 },
	{ "sub_cqs_per_cq", GET_CONTEXT, DRIVER_OUT, 8, 2 },
	{ "inline_buf_size", GET_CONTEXT, DRIVER_OUT, 10, 2 },
	{ "max_llq_size", GET_CONTEXT, DRIVER_OUT, 12, 4 },
	{ "max_tx_batch", GET_CONTEXT, DRIVER_OUT, 16, 2 },
	{ "min_sq_wr", GET_CONTEXT, DRIVER_OUT, 18, 2 },
	{ "inline_buf_size_ex", GET_CONTEXT, DRIVER_OUT, 20, 2 },
	CORE_FIELD(max_qp),
	CORE_FIELD(max_qp_wr),
	CORE_FIELD(max_sge_rd),
	{ "max_sq_wr", QUERY_DEVICE_EX, DRIVER_OUT, 4, 4 },
	{ "max_rq_wr", QUERY_DEVICE_EX, DRIVER_OUT, 8, 4 },
	{ "max_sq_sge", QUERY_DEVICE_EX, DRIVER_OUT, 12, 2 },
	{ "max_rq_sge", QUERY_DEVICE_EX, DRIVER_OUT, 14, 2 },
	{ "device_caps", QUERY_DEVICE_EX, DRIVER_OUT, 20, 4 },
	{ "cqe", CREATE_CQ, CQ_DEPTH_OUT, 0, 4 },
	{ "the CQ's comp_mask", CREATE_CQ, DRIVER_OUT, 0, 4 },
	{ "q_mmap_size", CREATE_CQ, DRIVER_OUT, 16, 8 },
	{ "db_off", CREATE_CQ, DRIVER_OUT, 28, 4 },
	{ "max_send_wr", CREATE_QP, QP_CAPS_OUT, 0, 4 },
	{ "max_recv_wr", CREATE_QP, QP_CAPS_OUT, 4, 4 },
	{ "max_send_sge", CREATE_QP, QP_CAPS_OUT, 8, 4 },
	{ "max_recv_sge", CREATE_QP, QP_CAPS_OUT, 12, 4 },
	{ "max_inline_data", CREATE_QP, QP_CAPS_OUT, 16, 4 },
	{ "qp_num", CREATE_QP, QP_NUMBER_OUT, 0, 4 },
	{ "rq_db_offset", CREATE_QP, DRIVER_OUT, 4, 4 },
	{ "sq_db_offset", CREATE_QP, DRIVER_OUT, 8, 4 },
	{ "llq_desc_offset", CREATE_QP, DRIVER_OUT, 12, 4 },
	{ "rq_mmap_size", CREATE_QP, DRIVER_OUT, 24, 8 },
	{ "send_sub_cq_idx", CREATE_QP, DRIVER_OUT, 56, 2 },
	{ "recv_sub_cq_idx", CREATE_QP, DRIVER_OUT, 58, 2 },
};

static const uint64_t absurdities[] = {
	0, 1, 2, 3, 63, 127, 4092, 4095, 4096, 32768, 65535, 65536, INT32_MAX, 1u << 31, UINT64_MAX,
};

static struct lie {
	const struct field *field;
	uint64_t value;
} lies[MAX_LIES];

static unsigned sub_cqs;
static long trials, queues_driven, refusals;

static void *input(command_t *command, uint16_t id)
{
	return input_of(MUST(find_attribute(command, id)));
}

/* Writes `width` bytes of `value` into an output. */
static void answer(command_t *command, uint16_t id, size_t offset, size_t width, uint64_t value)
{
	attribute_t *attribute = find_attribute(command, id);

	if (!attribute || offset + width > attribute->len)
		return;
	memcpy((char *)output_of(attribute) + offset, &value, width);
	attribute->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

static void grant_cq(command_t *command)
{
	uint32_t depth = *(uint32_t *)input(command, CQ_DEPTH_IN);

	sub_cqs = ((uint16_t *)input(command, DRIVER_IN))[4];
	answer(command, CQ_DEPTH_OUT, 0, 4, depth);
	/* The reply offers a doorbell, and a ring of the right size. */
	answer(command, DRIVER_OUT, 0, 4, 1);
	answer(command, DRIVER_OUT, 16, 8, (uint64_t)depth * sub_cqs * CQE_BYTES);
}

static void grant_qp(command_t *command)
{
	const uint32_t *caps = input(command, QP_CAPS_IN), *request = input(command, DRIVER_IN);

	for (size_t i = 0; i < sizeof(struct ibv_qp_cap) / 4; i++)
		answer(command, QP_CAPS_OUT, 4 * i, 4, caps[i]);
	answer(command, QP_NUMBER_OUT, 0, 4, 5);
	/* The receive ring has the size that was asked for. */
	answer(command, DRIVER_OUT, 24, 8, request[1]);
}

static int on_command(command_t *command)
{
	enum command_id id = identify(command);
	int error = 0;

	if (id == CREATE_CQ)
		grant_cq(command);
	else if (id == CREATE_QP)
		grant_qp(command);
	else if (id == DESTROY_CQ || id == DESTROY_QP)
		answer(command, 1, 0, id == DESTROY_CQ ? 8 : 4, 0);
	else if (id != MODIFY_QP)
		error = tap_forward(command);
	for (struct lie *lie = lies; !error && lie < lies + MAX_LIES; lie++)
		if (lie->field && lie->field->command == id)
			answer(command, lie->field->attribute, lie->field->offset, lie->field->width,
			       lie->value);
	return error;
}

/* A real kernel maps exactly what it offered. This one maps anything that fits in the address space. */
static int on_mapping(size_t length, int protection, int flags, off_t key)
{
	(void)protection, (void)flags, (void)key;
	return length >> 33 ? ENOMEM : 0;
}

static bool accepted(const void *object)
{
	CHECK(object || errno);
	refusals += !object;
	return object;
}

#define ACCEPTED(call) (errno = 0, accepted(call))

static void check_inside_mappings(const struct puppet_wq *wq)
{
	CHECK(is_device_memory(wq->ring, (size_t)wq->depth * wq->entry_size));
	CHECK(is_device_memory(wq->doorbell, sizeof(*wq->doorbell)));
	CHECK(wq->max_batch > 0 && wq->depth > 0 && !(wq->depth & (wq->depth - 1)));
}

/* Posts a send that is as large as the QP's capacities allow. */
static int post_largest_send(struct ibv_qp *qp, const struct ibv_qp_cap *cap, struct ibv_ah *ah,
			     uint64_t wr_id)
{
	static struct ibv_sge sges[UINT16_MAX + 1];
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(ex);
	ex->wr_id = wr_id;
	ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(ex);
	if (wr_id % 2)
		ibv_wr_set_sge_list(ex, cap->max_send_sge, sges);
	else
		ibv_wr_set_inline_data(ex, sges, cap->max_inline_data);
	ibv_wr_set_ud_addr(ex, ah, 0, 0);
	return ibv_wr_complete(ex);
}

static void complete(struct ibv_cq *cq, struct puppet_cq *ring, struct puppet_cqe cqe, uint64_t wr_id)
{
	struct ibv_wc wc;

	puppet_write_cqe(ring, 0, &cqe);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 1);
	CHECK_EQ(wc.wr_id, wr_id);
}

/* Fills each queue to exactly its granted depth, then frees and refills one slot. */
static void drive(struct ibv_qp *qp, const struct ibv_qp_cap *cap, struct puppet_cq *ring,
		  struct ibv_ah *ah)
{
	struct ibv_sge sge = { 0 };
	struct puppet_send send;
	struct puppet_recv recv;
	struct puppet_qp puppet;

	CHECK_OK(puppet_qp_attach(&puppet, qp));
	check_inside_mappings(&puppet.sq);
	check_inside_mappings(&puppet.rq);
	CHECK(cap->max_send_wr <= puppet.sq.depth);
	CHECK((uint64_t)cap->max_recv_wr * cap->max_recv_sge <= puppet.rq.depth);
	ready_qp(qp);
	for (uint32_t i = 0; i < cap->max_send_wr; i++)
		CHECK_OK(post_largest_send(qp, cap, ah, i));
	for (uint32_t i = 0; i < cap->max_recv_wr; i++)
		CHECK_OK(post_recv(qp, i, sge));
	CHECK(puppet_take_send(&puppet, &send) && puppet_take_recv(&puppet, &recv));
	CHECK_EQ(post_largest_send(qp, cap, ah, 0), ENOMEM);
	CHECK_EQ(post_recv(qp, 0, sge), ENOMEM);
	complete(qp->send_cq, ring, puppet_send_cqe(&puppet, &send), 0);
	complete(qp->recv_cq, ring, puppet_recv_cqe(&puppet, &recv, 0), 0);
	CHECK_OK(post_largest_send(qp, cap, ah, 0));
	CHECK_OK(post_recv(qp, 0, sge));
	queues_driven++;
}

static void try_qps(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_ah *ah)
{
	struct efadv_device_attr efa;
	struct puppet_cq ring;

	CHECK_OK(puppet_cq_attach(&ring, cq, 1));
	CHECK(is_device_memory(ring.ring, (size_t)ring.depth * ring.entry_size * sub_cqs));
	CHECK(!ring.doorbell || is_device_memory(ring.doorbell, sizeof(*ring.doorbell)));
	CHECK_EQ(ibv_req_notify_cq(cq, 0) == 0, ring.doorbell != NULL);
	CHECK_OK(efadv_query_device(pd->context, &efa, sizeof(efa)));

	struct efadv_sq_depth_attr sq = { .max_inline_data = efa.inline_buf_size_ex };
	struct efadv_rq_depth_attr rq = { .max_recv_sge = efa.max_rq_sge };
	int send_depth = efadv_get_max_sq_depth(pd->context, &sq, sizeof(sq));
	int recv_depth = efadv_get_max_rq_depth(pd->context, &rq, sizeof(rq));
	const struct ibv_qp_cap least_and_most[] = {
		{ 0 },
		{ send_depth, recv_depth, efa.max_sq_sge, efa.max_rq_sge, efa.inline_buf_size_ex },
	};

	CHECK(send_depth >= 0 && recv_depth >= 0);
	for (size_t i = 0; i < ARRAY_SIZE(least_and_most); i++) {
		struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 0, OPS_SEND);
		struct ibv_qp *qp;

		attr.cap = least_and_most[i];
		if (!ACCEPTED(qp = try_qp(&attr)))
			continue;
		drive(qp, &attr.cap, &ring, ah);
		CHECK_OK(ibv_destroy_qp(qp));
	}
}

static void run_trial(struct ibv_device *device)
{
	struct ibv_context *context;
	struct ibv_cq *cq;

	/* If the program fails, the last such line says which reply it was given. */
	for (struct lie *lie = lies; lie < lies + MAX_LIES && lie->field; lie++)
		fprintf(stderr, "trial %ld: %s is %#lx\n", trials, lie->field->name, lie->value);
	trials++;
	if (!ACCEPTED(context = ibv_open_device(device)))
		return;
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_ah *ah = make_ah(pd);

	CHECK_OK(ibv_query_device(context, &(struct ibv_device_attr){ 0 }));
	if (ACCEPTED(cq = ibv_create_cq(context, 2, NULL, NULL, 0))) {
		try_qps(pd, cq, ah);
		CHECK_OK(ibv_destroy_cq(cq));
	}
	CHECK_OK(ibv_destroy_ah(ah));
	CHECK_OK(ibv_dealloc_pd(pd));
	CHECK_OK(ibv_close_device(context));
	CHECK(!mappings.count && !tap.kernel_objects);
}

void lie_in_replies(long rounds)
{
	struct ibv_device **devices = MUST(ibv_get_device_list(NULL));

	tap.command = on_command;
	mappings.before = on_mapping;
	mappings.anonymous = true;
	run_trial(devices[0]);
	CHECK(queues_driven == 2 && !refusals);
	for (size_t field = 0; field < ARRAY_SIZE(fields); field++) {
		for (size_t value = 0; value < ARRAY_SIZE(absurdities); value++) {
			lies[0] = (struct lie){ &fields[field], absurdities[value] };
			run_trial(devices[0]);
		}
	}
	for (long left = rounds * RANDOM_TRIALS_PER_ROUND; left; left--) {
		for (struct lie *lie = lies; lie < lies + MAX_LIES; lie++)
			*lie = (struct lie){ &fields[below(ARRAY_SIZE(fields))],
					     one_in(2) ? edgy() : absurdities[below(ARRAY_SIZE(absurdities))] };
		run_trial(devices[0]);
	}
	CHECK(refusals);
	printf("%ld sets of absurd replies\n%ld QPs driven under them\n", trials, queues_driven);
	ibv_free_device_list(devices);
}
