// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "life.h"

#include <sys/mman.h>

#include "harness.h"
#include "puppet.h"

enum { DEPTH = 16, DMABUF_BYTES = 1 << 16 };
enum kind { PLAIN, EXTENDED, EXTERNAL, KINDS };

static struct ibv_device *device;
static unsigned sub_cqs;
static int dmabuf;
static uint8_t *dmabuf_memory;

static struct ibv_context *context;
static struct ibv_pd *pd, *parent;
static struct ibv_td *td;
static struct ibv_mr *mr, *dmabuf_mr;
static struct ibv_ah *ah;
static struct ibv_comp_channel *channel;
static struct ibv_comp_cntr *counter;
static struct ibv_cq *cqs[KINDS];
static struct ibv_qp *qps[KINDS];
static struct puppet_cq cq_puppets[KINDS];
static struct puppet_qp qp_puppets[KINDS];

void prepare_life(unsigned sub_cq_count)
{
	sub_cqs = sub_cq_count;
	device = MUST(MUST(ibv_get_device_list(NULL))[0]);
	check_provider();
	dmabuf = memfd_create("dmabuf", 0);
	CHECK_OK(ftruncate(dmabuf, DMABUF_BYTES));
	dmabuf_memory = mmap(NULL, DMABUF_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, dmabuf, 0);
	CHECK(dmabuf_memory != MAP_FAILED);
}

static int error_of(const void *object)
{
	if (!object && !errno)
		FAIL("NULL without errno");
	return object ? 0 : errno;
}

static struct ibv_ah *create_ah(void)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfe, 0x80 } };

	return ibv_create_ah(parent, &attr);
}

static struct ibv_cq *create_cq(enum kind kind)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = 2 * DEPTH,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
		.parent_domain = parent,
	};
	struct efadv_cq_init_attr efa = {
		.flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
		.ext_mem_dmabuf = { .buffer = dmabuf_memory, .length = DMABUF_BYTES, .fd = dmabuf },
	};
	struct ibv_cq *cq;

	if (kind == PLAIN) {
		cq = ibv_create_cq(context, attr.cqe, NULL, channel, 0);
	} else if (kind == EXTENDED) {
		attr.channel = channel;
		cq = (struct ibv_cq *)ibv_create_cq_ex(context, &attr);
	} else {
		memset(dmabuf_memory, 0, DMABUF_BYTES);
		cq = (struct ibv_cq *)efadv_create_cq(context, &attr, &efa, sizeof(efa));
	}
	if (cq)
		CHECK_OK(puppet_cq_attach(&cq_puppets[kind], cq, sub_cqs));
	return cq;
}

/* Each QP has the CQ of its own kind for sends, and the plain CQ for receives. */
static struct ibv_qp *create_qp(enum kind kind)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(kind == PLAIN ? pd : parent, cqs[kind], DEPTH, OPS_ALL);
	struct ibv_qp_init_attr *plain = (struct ibv_qp_init_attr *)&attr;
	struct ibv_qp *qp;

	attr.recv_cq = cqs[PLAIN];
	attr.cap.max_send_wr = DEPTH - 1;
	attr.qp_type = kind == PLAIN ? IBV_QPT_UD : IBV_QPT_DRIVER;
	if (kind == PLAIN)
		qp = ibv_create_qp(pd, plain);
	else if (kind == EXTENDED)
		qp = try_qp(&attr);
	else
		qp = efadv_create_driver_qp(parent, plain, EFADV_QP_DRIVER_TYPE_SRD);
	if (qp)
		CHECK_OK(puppet_qp_attach(&qp_puppets[kind], qp));
	else
		CHECK_EQ(attr.cap.max_send_wr, DEPTH - 1);
	return qp;
}

static int make_ready(enum kind kind)
{
	int error = 0;

	while (!error && qps[kind]->state != IBV_QPS_RTS)
		error = move_qp(qps[kind], qps[kind]->state + 1);
	return error;
}

static int reset(enum kind kind)
{
	int error = move_qp(qps[kind], IBV_QPS_RESET);

	if (!error)
		puppet_qp_reset(&qp_puppets[kind]);
	else
		CHECK_EQ(qps[kind]->state, IBV_QPS_RTS);
	return error;
}

static void expect_completion(enum kind kind, uint64_t wr_id)
{
	struct ibv_wc wcs[2];

	CHECK_EQ(ibv_poll_cq(cqs[kind], 2, wcs), 1);
	CHECK_EQ(wcs[0].wr_id, wr_id);
}

static void use_qp(enum kind kind)
{
	static uint64_t wr_id;
	struct ibv_sge sge = { 0 };

	CHECK_OK(post_recv(qps[kind], ++wr_id, sge));
	CHECK_EQ(puppet_complete_recvs(&qp_puppets[kind], &cq_puppets[PLAIN], 0, 0), 1);
	expect_completion(PLAIN, wr_id);
	CHECK_OK(post_send(qps[kind], ++wr_id, sge, ah, 0));
	CHECK_EQ(puppet_complete_sends(&qp_puppets[kind], &cq_puppets[kind], sub_cqs - 1), 1);
	expect_completion(kind, wr_id);
}

/* Posts a session as large as the queue. */
static int large_session(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(qps[EXTENDED]);
	struct ibv_wc wcs[DEPTH];

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (qp->wr_id = 0; qp->wr_id < DEPTH; qp->wr_id++) {
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, 0, 0, 0);
		ibv_wr_set_ud_addr(qp, ah, 0, 0);
	}
	int error = ibv_wr_complete(qp), posted = error ? 0 : DEPTH;

	CHECK_EQ(puppet_complete_sends(&qp_puppets[EXTENDED], &cq_puppets[EXTENDED], 0), posted);
	CHECK_EQ(ibv_poll_cq(cqs[EXTENDED], DEPTH, wcs), posted);
	for (int i = 0; i < posted; i++)
		CHECK_EQ(wcs[i].wr_id, i);
	return errno = error;
}

void use_everything(void)
{
	struct efadv_mr_attr mr_attr;
	struct efadv_ah_attr ah_attr;
	uint64_t count;

	for (enum kind kind = 0; kind < KINDS; kind++) {
		if (qps[kind] && qps[kind]->state == IBV_QPS_RTS)
			use_qp(kind);
		if (!cqs[kind])
			continue;
		struct ibv_qp_init_attr_ex attr = qp_attr(pd, cqs[kind], DEPTH, OPS_ALL);

		CHECK_OK(ibv_destroy_qp(MUST(try_qp(&attr))));
		CHECK_EQ(ibv_poll_cq(cqs[kind], 1, &(struct ibv_wc){ 0 }), 0);
	}
	if (counter) {
		CHECK_OK(ibv_set_comp_cntr(counter, 77));
		CHECK_OK(ibv_read_comp_cntr(counter, &count));
		CHECK_EQ(count, 77);
	}
	if (mr)
		CHECK_OK(efadv_query_mr(mr, &mr_attr, sizeof(mr_attr)));
	if (dmabuf_mr)
		CHECK_OK(efadv_query_mr(dmabuf_mr, &mr_attr, sizeof(mr_attr)));
	if (ah)
		CHECK_OK(efadv_query_ah(ah, &ah_attr, sizeof(ah_attr)));
	if (pd)
		CHECK_OK(ibv_destroy_ah(make_ah(parent ?: pd)));
}

/* This has room for the result of any query. */
static uint64_t answer[128];
#define ANSWER ((void *)answer)

/* The steps in order: MAKE(name, object, call), DO(name, call) and END(name, object, function). */
#define LIFE(MAKE, DO, END)                                                                      \
	MAKE(context, context, ibv_open_device(device))                                          \
	DO(query_device, ibv_query_device(context, ANSWER))                                      \
	DO(query_device_ex, ibv_query_device_ex(context, NULL, ANSWER))                          \
	DO(query_port, ibv_query_port(context, 1, ANSWER))                                       \
	DO(query_port_speed, ibv_query_port_speed(context, 1, ANSWER))                           \
	DO(query_counter_caps, ibv_query_comp_cntr_caps(context, ANSWER))                        \
	MAKE(pd, pd, ibv_alloc_pd(context))                                                      \
	MAKE(td, td, ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }))                     \
	MAKE(parent, parent,                                                                     \
	     ibv_alloc_parent_domain(context,                                                    \
				     &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = td })) \
	MAKE(mr, mr, ibv_reg_mr(parent, answer, sizeof(answer), ACCESS_ALL))                     \
	MAKE(dmabuf_mr, dmabuf_mr, ibv_reg_dmabuf_mr(pd, 0, DMABUF_BYTES, 0, dmabuf, 0))         \
	DO(query_mr, efadv_query_mr(mr, ANSWER, sizeof(struct efadv_mr_attr)))                   \
	MAKE(ah, ah, create_ah())                                                                \
	MAKE(channel, channel, ibv_create_comp_channel(context))                                 \
	MAKE(counter, counter,                                                                   \
	     ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }))              \
	DO(set_counter, ibv_set_comp_cntr(counter, 1))                                           \
	DO(add_to_counter, ibv_inc_comp_cntr(counter, 1))                                        \
	DO(set_errors, ibv_set_err_comp_cntr(counter, 1))                                        \
	DO(add_to_errors, ibv_inc_err_comp_cntr(counter, 1))                                     \
	MAKE(plain_cq, cqs[PLAIN], create_cq(PLAIN))                                             \
	MAKE(extended_cq, cqs[EXTENDED], create_cq(EXTENDED))                                    \
	MAKE(external_cq, cqs[EXTERNAL], create_cq(EXTERNAL))                                    \
	MAKE(ud_qp, qps[PLAIN], create_qp(PLAIN))                                                \
	MAKE(extended_qp, qps[EXTENDED], create_qp(EXTENDED))                                    \
	MAKE(driver_qp, qps[EXTERNAL], create_qp(EXTERNAL))                                      \
	DO(attach_counter,                                                                       \
	   ibv_qp_attach_comp_cntr(qps[EXTENDED], counter,                                       \
				   &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = 1 }))      \
	DO(ready_ud_qp, make_ready(PLAIN))                                                       \
	DO(ready_extended_qp, make_ready(EXTENDED))                                              \
	DO(ready_driver_qp, make_ready(EXTERNAL))                                                \
	DO(query_qp, ibv_query_qp(qps[PLAIN], ANSWER, IBV_QP_CAP, &(struct ibv_qp_init_attr){ 0 })) \
	DO(large_session, large_session())                                                       \
	DO(reset_qp, reset(EXTENDED))                                                            \
	DO(ready_qp_again, make_ready(EXTENDED))                                                 \
	END(ud_qp, qps[PLAIN], ibv_destroy_qp)                                                   \
	END(extended_qp, qps[EXTENDED], ibv_destroy_qp)                                          \
	END(driver_qp, qps[EXTERNAL], ibv_destroy_qp)                                            \
	END(plain_cq, cqs[PLAIN], ibv_destroy_cq)                                                \
	END(extended_cq, cqs[EXTENDED], ibv_destroy_cq)                                          \
	END(external_cq, cqs[EXTERNAL], ibv_destroy_cq)                                          \
	END(counter, counter, ibv_destroy_comp_cntr)                                             \
	END(channel, channel, ibv_destroy_comp_channel)                                          \
	END(ah, ah, ibv_destroy_ah)                                                              \
	END(dmabuf_mr, dmabuf_mr, ibv_dereg_mr)                                                  \
	END(mr, mr, ibv_dereg_mr)                                                                \
	END(parent, parent, ibv_dealloc_pd)                                                      \
	END(td, td, ibv_dealloc_td)                                                              \
	END(pd, pd, ibv_dealloc_pd)                                                              \
	END(context, context, ibv_close_device)

#define DEFINE_DO(name, ...)          \
	static int do_##name(void)    \
	{                             \
		return __VA_ARGS__;   \
	}
#define DEFINE_MAKE(name, object, ...) DEFINE_DO(make_##name, error_of(object = __VA_ARGS__))
#define DEFINE_END(name, object, function) DEFINE_DO(end_##name, function(object) ?: (object = NULL, 0))
LIFE(DEFINE_MAKE, DEFINE_DO, DEFINE_END)

#define LIST_DO(name, ...) { #name, do_##name, NULL },
#define LIST_MAKE(name, ...) { "make_" #name, do_make_##name, NULL },
#define LIST_END(name, object, function) { "end_" #name, do_end_##name, &object },
const struct step steps[] = { LIFE(LIST_MAKE, LIST_DO, LIST_END) };
const size_t step_count = ARRAY_SIZE(steps);
