// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Sends itself a message. It is linked statically, so no preloaded library could have reached it. */
#include <sys/auxv.h>

#include "harness.h"

int main(void)
{
	struct ibv_context *context = MUST(ibv_open_device(MUST(*MUST(ibv_get_device_list(NULL)))));
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_mr *mr = make_mr(pd, 4096, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_cq_ex_to_cq(make_cq(context, 16));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 16, OPS_SEND);
	struct ibv_qp *qp = make_qp(&attr);

	/* With no dynamic linker, the provider can only be the one that was linked in. */
	CHECK_EQ(getauxval(AT_BASE), 0);
	fill_pattern(mr->addr, 1000, 1);
	CHECK_OK(post_recv(qp, 0, sge_at(mr, 2048, 1000)));
	CHECK_OK(post_send(qp, 1, sge_at(mr, 0, 1000), make_ah(pd), qp->qp_num));
	CHECK(wait_wc(cq).status == IBV_WC_SUCCESS && wait_wc(cq).status == IBV_WC_SUCCESS);
	CHECK(has_pattern((uint8_t *)mr->addr + 2048, 1000, 1));
	return 0;
}
