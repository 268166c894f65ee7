// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Creating, moving and destroying QPs. */
#include "mappings.h"
#include "tap.h"
#include "world.h"

/* The capacities of the last QP destroyed, so that its number can come back with the same depths. */
static struct ibv_qp_cap last_cap;

static bool endures(const struct qp *qp)
{
	return world.endurance && qp == world.qps[0];
}

struct qp *any_qp(void)
{
	return world.endurance && !one_in(8) ? world.qps[0] : ANY(world.qps);
}

static uint32_t any_depth(uint32_t limit)
{
	/* Avoided: C shifts by 64 when it rounds a depth of 0 up. */
	return RARELY(25, (limit >> below(3)) + below(2), between(1, 1 << below(9))) ?: 1;
}

static struct ibv_qp_cap any_cap(void)
{
	const struct efadv_device_attr *efa = &world.efa;
	uint32_t max_inline = efa->inline_buf_size_ex;

	if (last_cap.max_send_wr && one_in(2))
		return last_cap;
	return (struct ibv_qp_cap){
		.max_send_wr = any_depth(world.device.max_qp_wr),
		.max_recv_wr = any_depth(efa->max_rq_wr),
		.max_send_sge = RARELY(8, below(efa->max_sq_sge + 2), efa->max_sq_sge),
		/* Avoided: C divides by this, so it is never 0. */
		.max_recv_sge = RARELY(25, efa->max_rq_sge + 1, 1 + below(efa->max_rq_sge)),
		.max_inline_data = RARELY(3, below(max_inline + 4), ONE_OF(efa->inline_buf_size, max_inline)),
	};
}

static uint64_t any_operations(bool is_srd)
{
	uint64_t supported = OPS_SEND;

	if (is_srd && device_has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ))
		supported |= IBV_QP_EX_WITH_RDMA_READ;
	if (is_srd && device_has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE))
		supported |= OPS_WRITE;
	return RARELY(5, supported & random64(), supported) | STRAY_BIT(20, 12);
}

static struct qp_recipe any_recipe(struct cq *send_cq, struct cq *recv_cq)
{
	bool is_srd = !one_in(4);
	uint16_t flags = 0;

	if (device_has(EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV))
		flags |= EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
	if (device_has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) && world.efa.inline_buf_size_ex > 32)
		flags |= EFADV_QP_FLAGS_INLINE_WRITE;
	return (struct qp_recipe){
		.attr = {
			.qp_context = (void *)(uintptr_t)below(100),
			.send_cq = send_cq ? send_cq->verbs : NULL,
			.recv_cq = recv_cq ? recv_cq->verbs : NULL,
			/* Any SRQ is refused without being read, so the pointer need not be valid. */
			.srq = (void *)RARELY(60, ARENA, 0),
			.cap = any_cap(),
			.qp_type = RARELY(30, ONE_OF(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_RAW_PACKET),
					  is_srd ? IBV_QPT_DRIVER : IBV_QPT_UD),
			.sq_sig_all = one_in(3),
			.comp_mask = (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ^
				     STRAY_BIT(10, 8),
			.pd = any_pd(),
			.send_ops_flags = any_operations(is_srd),
		},
		.efa = {
			.comp_mask = STRAY_BIT(60, 64),
			.driver_qp_type = RARELY(60, edgy(), EFADV_QP_DRIVER_TYPE_SRD),
			.flags = (flags & below(4)) | STRAY_BIT(20, 4),
			.sl = RARELY(4, below(256), 0),
			.reserved = STRAY_BIT(60, 8),
			.wr_flags = below(2) | STRAY_BIT(60, 64),
		},
	};
}

/* Creates the QP through any of the four functions, mostly one that suits its type. */
static struct ibv_qp *follow(struct qp_recipe *recipe)
{
	struct ibv_qp_init_attr_ex *attr = &recipe->attr;
	struct ibv_qp_init_attr *plain = (struct ibv_qp_init_attr *)attr;
	struct {
		struct efadv_qp_init_attr known;
		uint64_t unknown;
	} efa = { recipe->efa, STRAY_BIT(2, 64) };
	uint32_t inlen = RARELY(6, ONE_OF(0, 8, 12, 16, sizeof(efa)), sizeof(efa.known));
	bool as_srd = (attr->qp_type == IBV_QPT_DRIVER) != one_in(30), extended = !one_in(6);

	/* Avoided: C checks `reserved` even when it lies past `inlen`. */
	if (inlen <= offsetof(struct efadv_qp_init_attr, reserved))
		efa.known.reserved = recipe->efa.flags = 0;
	if (as_srd && extended)
		return OBJECT(efadv_create_qp_ex(world.context, attr, &efa.known, inlen));
	recipe->efa.flags = 0;
	if (as_srd)
		return OBJECT(efadv_create_driver_qp(attr->pd, plain, efa.known.driver_qp_type));
	if (extended)
		return OBJECT(ibv_create_qp_ex(world.context, attr));
	return OBJECT(ibv_create_qp(attr->pd, plain));
}

static void note_new_qp(const struct qp *qp)
{
	const struct ibv_qp_init_attr_ex *attr = &qp->recipe.attr;
	const struct ibv_qp *verbs = qp->verbs;

	note("QP %u number %u type %d state %d context %p, links %d%d%d%d", verbs->handle,
	     verbs->qp_num, verbs->qp_type, verbs->state, verbs->qp_context, verbs->pd == attr->pd,
	     verbs->send_cq == attr->send_cq, verbs->recv_cq == attr->recv_cq, !verbs->srq);
	note_bytes("cap", &qp->cap, sizeof(qp->cap));
	if (!qp->ex)
		return;
	struct efadv_qp *efa = efadv_qp_from_ibv_qp_ex(qp->ex);

	note("masks %#lx %#lx, wr_id %lu, wr_flags %#x", qp->ex->comp_mask, efa->comp_mask,
	     qp->ex->wr_id, qp->ex->wr_flags);
	note_pointers("functions", &qp->ex->wr_atomic_cmp_swp, &qp->ex->wr_flush);
	note_pointers("EFA functions", &efa->wr_set_processing_hints, &efa->wr_set_processing_hints);
}

static void make_ready(struct qp *qp)
{
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		if ((int)qp->verbs->state == state - 1)
			STATUS(move_qp(qp->verbs, state));
}

void create_qp(int place)
{
	struct qp *qp = MUST(calloc(1, sizeof(*qp)));
	bool will_endure = world.endurance && place == 0;

	qp->send.cq = will_endure ? world.cqs[0] : ANY(world.cqs);
	qp->recv.cq = will_endure || one_in(2) ? qp->send.cq : ANY(world.cqs);
	qp->recipe = any_recipe(qp->send.cq, qp->recv.cq);
	if (will_endure)
		qp->recipe.attr.cap.max_send_wr = qp->recipe.attr.cap.max_recv_wr = between(33, 256);
	note_bytes("asking for", &qp->recipe.attr.cap, sizeof(qp->cap));
	/* Avoided: C leaves `cap` changed after a failure, so it is recorded only on success. */
	if (!(qp->verbs = follow(&qp->recipe)))
		return free(qp);
	qp->ex = ibv_qp_to_qp_ex(qp->verbs);
	qp->cap = qp->recipe.attr.cap;
	qp->serial = world.incarnations++;
	note_new_qp(qp);
	describe_qp(qp);
	device_add_qp(qp);
	world.qps[place] = qp;
	TALLY("QPs");
	if (device_would_confuse(qp))
		destroy_qp(place);
	else if (will_endure || !one_in(5))
		make_ready(qp);
}

void destroy_qp(int place)
{
	struct qp *qp = world.qps[place];

	device_note_stray_stores(qp);
	CHECK_OK(STATUS(ibv_destroy_qp(qp->verbs)));
	note("%zu bytes mapped", mappings.bytes);
	device_remove_qp(qp);
	last_cap = qp->cap;
	world.qps[place] = NULL;
	free(qp);
}

void step_qp(void)
{
	int place = between(world.endurance, QPS - 1);

	if (world.qps[place]) {
		/* This leaves completions in the CQ that outlive their QP. */
		device_complete(one_in(2) ? &world.qps[place]->send : &world.qps[place]->recv);
		destroy_qp(place);
	}
	if (!one_in(5))
		create_qp(place);
}

static void modify(struct qp *qp, struct ibv_qp_attr *attr, int mask)
{
	bool resets = mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET;

	/* Avoided: a completion from before RESET corrupts C's pool of ids. */
	if (resets && qp->unpolled)
		return;
	note("asking for state %d mask %#x", attr->qp_state, mask);
	if (!STATUS(ibv_modify_qp(qp->verbs, attr, mask)) && resets)
		device_reset_qp(qp);
	note("state %d", qp->verbs->state);
}

/* Completes and polls what is in flight, as far as a few tries get. */
static void settle(struct qp *qp)
{
	for (int tries = 0; tries < 20; tries++) {
		struct queue *queue = tries % 2 ? &qp->send : &qp->recv;

		device_complete(queue);
		poll_any_way(queue->cq);
	}
}

void step_modify_qp(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = RARELY(2, below(8), ONE_OF(IBV_QPS_RESET, IBV_QPS_SQD, IBV_QPS_RTS)),
		.cur_qp_state = below(8),
		.qkey = edgy(),
		.sq_psn = edgy(),
		.pkey_index = one_in(10),
		.port_num = RARELY(10, below(3), 1),
		.rnr_retry = below(9),
	};
	int mask = IBV_QP_STATE ^ STRAY_BIT(3, 21) ^ STRAY_BIT(6, 21);
	struct qp *qp = ANY(world.qps);

	if (!qp || qp->spent || endures(qp))
		return;
	if (qp->verbs->state < IBV_QPS_RTS && !one_in(4))
		return make_ready(qp);
	if (attr.qp_state == IBV_QPS_RESET && !one_in(4))
		settle(qp);
	modify(qp, &attr, mask);
}
