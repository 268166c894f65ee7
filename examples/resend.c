/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Sends numbered messages to another host, and sends each again until it gets through. SRD hides
 * lost packets, but gives up on a peer that stays silent: riding out a partition is up to the program.
 *
 *   cc resend.c -o resend -libverbs -lefa
 *   ./resend receive FILE & ./resend send FILE      (FILE is a named pipe that both can open)
 */
#include <stdbool.h>
#include <stdlib.h>

#include <infiniband/efadv.h>

enum { MESSAGES = 100, QKEY = 0x11111111 };

#define TRY(succeeds) ((succeeds) ? (void)0 : (perror(#succeeds), exit(1)))

struct address {
	union ibv_gid gid;
	uint32_t qp_num;
};

/* The one buffer, which holds a message's number. */
static uint32_t number;
static struct ibv_sge buffer = { .length = sizeof(number) };

/* An SRD QP on the first device, ready to send. */
static struct ibv_qp *open_qp(void)
{
	static const int masks[] = { [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
				     [IBV_QPS_RTS] = IBV_QP_SQ_PSN };
	struct ibv_qp_init_attr init = { .cap = { 16, 16, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER };
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_qp *qp;

	TRY(devices && *devices && (context = ibv_open_device(*devices)));
	TRY(pd = ibv_alloc_pd(context));
	TRY(mr = ibv_reg_mr(pd, &number, sizeof(number), IBV_ACCESS_LOCAL_WRITE));
	buffer.addr = (uintptr_t)&number;
	buffer.lkey = mr->lkey;
	TRY(init.send_cq = init.recv_cq = ibv_create_cq(context, 32, NULL, NULL, 0));
	TRY(qp = efadv_create_driver_qp(pd, &init, EFADV_QP_DRIVER_TYPE_SRD));
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY };

		TRY(!(errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[state])));
	}
	return qp;
}

static struct ibv_wc wait_for_completion(struct ibv_qp *qp)
{
	struct ibv_wc wc;
	int polled;

	while (!(polled = ibv_poll_cq(qp->send_cq, 1, &wc)))
		;
	TRY(polled > 0);
	return wc;
}

static void receive_all(struct ibv_qp *qp, FILE *file)
{
	struct ibv_recv_wr wr = { .sg_list = &buffer, .num_sge = 1 }, *bad;
	struct address own = { .qp_num = qp->qp_num };

	TRY(!ibv_query_gid(qp->context, 1, 0, &own.gid));
	TRY(fwrite(&own, sizeof(own), 1, file) && !fclose(file));
	/* A message whose acknowledgement was lost comes twice, and is counted once. */
	for (uint32_t expected = 0; expected < MESSAGES; expected += number == expected) {
		TRY(!(errno = ibv_post_recv(qp, &wr, &bad)));
		TRY(wait_for_completion(qp).status == IBV_WC_SUCCESS);
	}
	printf("received all %d messages\n", MESSAGES);
}

static void send_all(struct ibv_qp *qp, FILE *file)
{
	struct ibv_send_wr wr = { .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND,
				  .send_flags = IBV_SEND_SIGNALED }, *bad;
	struct address peer;

	TRY(fread(&peer, sizeof(peer), 1, file));
	struct ibv_ah_attr route = { .grh.dgid = peer.gid, .is_global = 1, .port_num = 1 };

	TRY(wr.wr.ud.ah = ibv_create_ah(qp->pd, &route));
	wr.wr.ud.remote_qpn = peer.qp_num;
	wr.wr.ud.remote_qkey = QKEY;
	while (number < MESSAGES) {
		TRY(!(errno = ibv_post_send(qp, &wr, &bad)));
		struct ibv_wc wc = wait_for_completion(qp);

		TRY(wc.status == IBV_WC_SUCCESS || wc.status == IBV_WC_RESP_TIMEOUT_ERR);
		if (wc.status == IBV_WC_SUCCESS)
			number++;
		else
			printf("message %u: status %u, sending it again\n", number, wc.vendor_err);
	}
}

int main(int argc, char **argv)
{
	if (argc != 3 || (strcmp(argv[1], "send") && strcmp(argv[1], "receive"))) {
		fprintf(stderr, "usage: %s send|receive FILE\n", argv[0]);
		return 2;
	}
	bool sends = !strcmp(argv[1], "send");
	FILE *file;

	TRY(file = fopen(argv[2], sends ? "r" : "w"));
	(sends ? send_all : receive_all)(open_qp(), file);
	return 0;
}
