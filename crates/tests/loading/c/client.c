/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A library that uses EFA, as libfabric does. It calls every efadv function and moves a message, and
 * then names the file of the provider that served it.
 */
#include <dlfcn.h>

#include "harness.h"

void exercise(void);

static void query_everything(struct ibv_qp *qp, struct ibv_mr *mr, struct ibv_ah *ah)
{
	struct efadv_sq_depth_attr send_depth = { .max_send_sge = 1 };
	struct efadv_rq_depth_attr receive_depth = { .max_recv_sge = 1 };
	struct efadv_wq_attr send_ring, receive_ring;
	struct efadv_cq_attr cq_ring;
	struct efadv_mr_attr mr_attr;
	struct efadv_ah_attr ah_attr;

	CHECK_EQ(efadv_get_max_sq_depth(qp->context, &send_depth, sizeof(send_depth)), 4096);
	CHECK_EQ(efadv_get_max_rq_depth(qp->context, &receive_depth, sizeof(receive_depth)), 32768);
	CHECK_OK(efadv_query_qp_wqs(qp, &send_ring, &receive_ring, sizeof(send_ring)));
	CHECK_EQ(send_ring.num_entries, 16);
	CHECK_OK(efadv_query_cq(qp->send_cq, &cq_ring, sizeof(cq_ring)));
	CHECK_EQ(cq_ring.num_entries, 64);
	CHECK_OK(efadv_query_mr(mr, &mr_attr, sizeof(mr_attr)));
	CHECK_OK(efadv_query_ah(ah, &ah_attr, sizeof(ah_attr)));
}

/* Whether the device offers counters. If it does, one can be created. */
static bool has_counters(struct ibv_context *context)
{
	struct efadv_device_attr device;

	CHECK_OK(efadv_query_device(context, &device, sizeof(device)));
	if (!(device.device_caps & EFADV_DEVICE_ATTR_CAPS_COMP_CNTR))
		return false;
	MUST(efadv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 },
				    &(struct efadv_comp_cntr_init_attr){ 0 },
				    sizeof(struct efadv_comp_cntr_init_attr)));
	return true;
}

/* Uses the members that the two conversions lead to, whose places differ between providers. */
static void send_to_self(struct ibv_qp *qp, struct ibv_cq_ex *cq, struct ibv_mr *mr, struct ibv_ah *ah)
{
	struct ibv_qp_ex *qpx = MUST(ibv_qp_to_qp_ex(qp));
	union ibv_gid sender;

	fill_pattern(mr->addr, 1024, 1);
	CHECK_OK(post_recv(qp, 1, sge_at(mr, 1024, 1024)));
	ibv_wr_start(qpx);
	qpx->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qpx);
	efadv_wr_set_processing_hints(efadv_qp_from_ibv_qp_ex(qpx), 0);
	ibv_wr_set_sge(qpx, mr->lkey, (uintptr_t)mr->addr, 1024);
	ibv_wr_set_ud_addr(qpx, ah, qp->qp_num, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qpx));
	for (int completions = 0; completions < 2; completions++) {
		WAIT_UNTIL(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
		CHECK_OK(cq->status);
		if (ibv_wc_read_opcode(cq) == IBV_WC_RECV)
			CHECK_EQ(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &sender), -ENOENT);
		ibv_end_poll(cq);
	}
	CHECK(has_pattern((char *)mr->addr + 1024, 1024, 1));
}

void exercise(void)
{
	struct ibv_device **devices = MUST(ibv_get_device_list(NULL));

	if (!devices[0]) {
		puts("no device");
		return;
	}
	struct ibv_context *context = MUST(ibv_open_device(devices[0]));
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_mr *mr = make_mr(pd, 2048, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_ah *ah = make_ah(pd);
	struct efadv_cq_init_attr efa_cq = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_ex *cq =
		MUST(efadv_create_cq(context, &(struct ibv_cq_init_attr_ex){ .cqe = 64 }, &efa_cq, sizeof(efa_cq)));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), 16, OPS_SEND);
	struct efadv_qp_init_attr efa_qp = { .wr_flags = EFADV_WR_EX_WITH_PROCESSING_HINTS };
	struct ibv_qp *qp = MUST(efadv_create_qp_ex(context, &attr, &efa_qp, sizeof(efa_qp)));
	Dl_info provider;

	MUST(efadv_create_driver_qp(pd, (struct ibv_qp_init_attr *)&attr, EFADV_QP_DRIVER_TYPE_SRD));
	ready_qp(qp);
	send_to_self(qp, cq, mr, ah);
	query_everything(qp, mr, ah);
	CHECK(dladdr(context->ops.req_notify_cq, &provider));
	printf("served by %s%s\n", MUST(realpath(provider.dli_fname, NULL)),
	       has_counters(context) ? "" : " without counters");
}

#ifdef EARLY
__attribute__((constructor)) static void exercise_early(void)
{
	exercise();
}
#endif
