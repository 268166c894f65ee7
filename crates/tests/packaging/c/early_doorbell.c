// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Breaks a rule of the device: it rings a send doorbell before the QP is ready to send. Then it ends well. */
#include <stdio.h>
#include <stdlib.h>

#include <infiniband/efadv.h>

#define TRY(succeeds) ((succeeds) ? (void)0 : (perror(#succeeds), exit(1)))

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct efadv_wq_attr send = { 0 }, receive = { 0 };
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;

	TRY(devices && devices[0] && (context = ibv_open_device(devices[0])));
	TRY((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 } };

	TRY(qp = ibv_create_qp(pd, &attr));
	TRY(!(errno = efadv_query_qp_wqs(qp, &send, &receive, sizeof(send))));
	*(volatile uint32_t *)send.doorbell = 1;
	/* The device must see this doorbell while the QP exists, and it looks at them all before each command. */
	TRY(!(errno = ibv_query_port(context, 1, &(struct ibv_port_attr){ 0 })));
	return 0;
}
