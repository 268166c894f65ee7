// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Queries. Each gets a patterned buffer that is recorded whole, so the bytes left alone count too.
 * Avoided: C overruns an `inlen` that ends inside a field, so these end between fields.
 */
#include "mappings.h"
#include "tap.h"
#include "world.h"

#define PATTERN 0xa5

/* Declares `name`, pointing to a patterned `type` with room to spare. */
#define OUTPUT(type, name)                                         \
	uint64_t name##_words[sizeof(type) / 8 + 3];               \
	type *name = memset(name##_words, PATTERN, sizeof(name##_words))
#define NOTE(name) note_bytes(#name, name##_words, sizeof(name##_words))

/* A pointer into the device's memory is recorded as its offset in the page. */
static void *stable_pointer(void *pointer)
{
	uintptr_t address = (uintptr_t)pointer;

	if (all_bytes_are(&address, sizeof(address), PATTERN) || !pointer)
		return pointer;
	return (void *)((is_device_memory(pointer, 1) ? 0x10000 : 0x20000) + address % getpagesize());
}

void describe_cq(struct cq *cq)
{
	OUTPUT(struct efadv_cq_attr, attr);

	STATUS(efadv_query_cq(cq->verbs, attr, ONE_OF(0, 20, 24, 32, 32, 40)));
	attr->buffer = stable_pointer(attr->buffer);
	attr->doorbell = stable_pointer(attr->doorbell);
	NOTE(attr);
}

void describe_qp(struct qp *qp)
{
	OUTPUT(struct efadv_wq_attr, sq);
	OUTPUT(struct efadv_wq_attr, rq);

	STATUS(efadv_query_qp_wqs(qp->verbs, sq, rq, ONE_OF(0, 32, 36, 38, 40, 40, 48)));
	for (struct efadv_wq_attr *wq = sq; wq; wq = wq == sq ? rq : NULL) {
		wq->buffer = stable_pointer(wq->buffer);
		wq->doorbell = stable_pointer(wq->doorbell);
	}
	NOTE(sq);
	NOTE(rq);
}

static void query_device(void)
{
	struct ibv_query_device_ex_input input = { .comp_mask = STRAY_BIT(10, 32) };
	OUTPUT(struct ibv_device_attr, plain);
	OUTPUT(struct ibv_device_attr_ex, extended);
	OUTPUT(struct efadv_device_attr, efa);
	OUTPUT(struct ibv_comp_cntr_caps, counters);

	STATUS(ibv_query_device(world.context, plain));
	NOTE(plain);
	STATUS(ibv_query_device_ex(world.context, one_in(2) ? &input : NULL, extended));
	NOTE(extended);
	STATUS(efadv_query_device(world.context, efa, ONE_OF(0, 22, 24, 28, 32, 32, 40)));
	NOTE(efa);
	if (!device_has(EFADV_DEVICE_ATTR_CAPS_COMP_CNTR))
		return;
	STATUS(ibv_query_comp_cntr_caps(world.context, counters));
	NOTE(counters);
}

static void query_port(void)
{
	uint8_t number = RARELY(4, below(3), 1);
	OUTPUT(struct ibv_port_attr, port);
	OUTPUT(union ibv_gid, gid);
	OUTPUT(uint64_t, speed);

	STATUS(ibv_query_port(world.context, number, port));
	NOTE(port);
	STATUS(ibv_query_gid(world.context, number, one_in(4), gid));
	NOTE(gid);
	STATUS(ibv_query_port_speed(world.context, number, speed));
	NOTE(speed);
}

static void query_depths(void)
{
	struct efadv_sq_depth_attr sq = {
		.comp_mask = STRAY_BIT(10, 64),
		.flags = below(2) | STRAY_BIT(10, 32),
		.max_send_sge = RARELY(5, edgy(), below(3)),
		.max_rdma_sge = RARELY(5, edgy(), below(2)),
		.max_inline_data = RARELY(5, edgy(), below(82)),
	};
	/* Avoided: C divides by the number of SGEs, so it is never 0. */
	struct efadv_rq_depth_attr rq = { STRAY_BIT(10, 64), (uint32_t)RARELY(5, edgy(), below(5)) ?: 1 };

	STATUS(efadv_get_max_sq_depth(world.context, &sq, RARELY(10, 20, sizeof(sq))));
	STATUS(efadv_get_max_rq_depth(world.context, &rq, ONE_OF(8, 12, sizeof(rq), sizeof(rq))));
}

static void query_qp(struct qp *qp)
{
	const int known = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN |
			  IBV_QP_CAP | IBV_QP_RNR_RETRY;
	OUTPUT(struct ibv_qp_attr, attr);
	OUTPUT(struct ibv_qp_init_attr, init);

	if (!STATUS(ibv_query_qp(qp->verbs, attr, (known & random64()) | STRAY_BIT(8, 26), init))) {
		note("CQs %d%d", init->send_cq == qp->verbs->send_cq, init->recv_cq == qp->verbs->recv_cq);
		init->send_cq = init->recv_cq = NULL;
	}
	NOTE(attr);
	NOTE(init);
	STATUS(ibv_query_qp_data_in_order(qp->verbs, below(8), below(4)));
	describe_qp(qp);
	device_note_stray_stores(qp);
}

static void query_handles(void)
{
	struct ibv_mr *region = ANY(world.mrs);
	OUTPUT(struct efadv_ah_attr, ah);
	OUTPUT(struct efadv_mr_attr, mr);

	STATUS(efadv_query_ah(any_ah(), ah, ONE_OF(0, 8, 10, 16, 16, 24)));
	NOTE(ah);
	if (region)
		STATUS(efadv_query_mr(region, mr, ONE_OF(0, 14, 16, 16, 24)));
	NOTE(mr);
}

/* Verbs that EFA lacks. */
static void try_unsupported(struct qp *qp)
{
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 1, .max_sge = 1 } };
	union ibv_gid group = { 0 };

	CHECK(!OBJECT(ibv_create_srq(any_pd(), &srq)));
	CHECK(!OBJECT(ibv_alloc_mw(any_pd(), IBV_MW_TYPE_1)));
	CHECK(STATUS(ibv_resize_cq(qp->verbs->send_cq, 1)));
	CHECK(STATUS(ibv_attach_mcast(qp->verbs, &group, 0)));
}

void step_query(void)
{
	struct qp *qp = ANY(world.qps);

	switch (below(qp ? 7 : 4)) {
	case 0:
		return query_device();
	case 1:
		return query_port();
	case 2:
		return query_depths();
	case 3:
		return query_handles();
	case 4:
		return query_qp(qp);
	case 5:
		return describe_cq(qp->recv.cq);
	default:
		return try_unsupported(qp);
	}
}
