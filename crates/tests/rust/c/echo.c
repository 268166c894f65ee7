// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * A peer in C. It answers one message, and its immediate data plus one, to the QP that its argument numbers.
 * It prints its own QP's number first.
 */
#include <endian.h>

#include "harness.h"

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_cq *cq = ibv_cq_ex_to_cq(make_cq(context, 8));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 4, IBV_QP_EX_WITH_SEND_WITH_IMM);
	struct ibv_qp *qp = make_qp(&attr);
	struct ibv_mr *mr = make_mr(pd, 4096, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge sge = sge_at(mr, 0, 4096);

	check_provider();
	CHECK_OK(post_recv(qp, 0, sge));
	printf("%u\n", qp->qp_num);
	fflush(stdout);

	struct ibv_wc wc = wait_wc(cq);

	CHECK(wc.status == IBV_WC_SUCCESS && (wc.wc_flags & IBV_WC_WITH_IMM));
	CHECK_EQ(wc.src_qp, atoi(argv[1]));
	sge.length = wc.byte_len;
	struct ibv_send_wr *bad, reply = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = htobe32(be32toh(wc.imm_data) + 1),
		.wr.ud = { make_ah(pd), wc.src_qp, TEST_QKEY },
	};

	CHECK_OK(ibv_post_send(qp, &reply, &bad));
	CHECK_EQ(wait_wc(cq).status, IBV_WC_SUCCESS);
	return 0;
}
