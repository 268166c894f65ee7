/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A hazard: it changes a send's buffer before it has polled the completion. Then it ends well. */
#include <stdio.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

#define TRY(succeeds) ((succeeds) ? (void)0 : (perror(#succeeds), exit(1)))

int main(void)
{
	static volatile char byte;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_UD, .cap = { 1, 1, 1, 1, 0 } };
	struct ibv_ah_attr self = { .is_global = 1, .port_num = 1 };
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_qp *qp;

	TRY(devices && devices[0] && (context = ibv_open_device(devices[0])));
	TRY((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, (void *)&byte, 1, 0)));
	TRY((init.send_cq = init.recv_cq = ibv_create_cq(context, 8, NULL, NULL, 0)) && (qp = ibv_create_qp(pd, &init)));
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		const int masks[] = { 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };

		TRY(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1 }, IBV_QP_STATE | masks[state]));
	}
	struct ibv_sge buffer = { (uintptr_t)&byte, 1, mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND,
				  .send_flags = IBV_SEND_SIGNALED }, *bad;

	TRY(!ibv_query_gid(context, 1, 0, &self.grh.dgid) && (wr.wr.ud.ah = ibv_create_ah(pd, &self)));
	TRY(!ibv_post_send(qp, &wr, &bad));
	byte = 1;
	while (!ibv_poll_cq(qp->send_cq, 1, &(struct ibv_wc){ 0 }))
		;
	return 0;
}
