/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * One process waits on a completion counter for another's RDMA writes. It posts no receive and
 * polls no completion queue. The writer gets by without polling only because its queue holds all
 * its writes, and neither count comes near the device's maximum, where it would wrap:
 * efadv_create_comp_cntr(3) has a loop for a program that goes on.
 *
 *   cc counter.c -o counter -libverbs -lefa      (rdma-core 65)
 *   ./counter wait 127.0.0.1 18515 & ./counter write 127.0.0.1 18515
 */
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

#include <infiniband/efadv.h>

enum { WRITES = 8, QKEY = 0x11111111 };

#define TRY(succeeds) ((succeeds) ? (void)0 : (perror(#succeeds), exit(1)))

struct address {
	union ibv_gid gid;
	uint32_t qp_num, rkey;
	uint64_t buffer;
};

static char slots[WRITES][32];

/* The TCP connection over which the two processes swap addresses. */
static int meet(bool listens, const char *host, const char *port)
{
	struct addrinfo *at;
	int fd;

	TRY(!getaddrinfo(host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &at));
	TRY((fd = socket(at->ai_family, SOCK_STREAM, 0)) >= 0);
	if (listens) {
		TRY(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
		TRY(!bind(fd, at->ai_addr, at->ai_addrlen) && !listen(fd, 1));
		TRY((fd = accept(fd, NULL, NULL)) >= 0);
	}
	for (int tries = 1; !listens && connect(fd, at->ai_addr, at->ai_addrlen); usleep(100000))
		TRY(tries++ < 100);
	freeaddrinfo(at);
	return fd;
}

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY };

	TRY(!(errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask)));
}

int main(int argc, char **argv)
{
	if (argc != 4 || (strcmp(argv[1], "wait") && strcmp(argv[1], "write"))) {
		fprintf(stderr, "usage: %s wait|write WAITER_HOST PORT\n", argv[0]);
		return 2;
	}
	bool waits = !strcmp(argv[1], "wait");
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_comp_cntr *counter;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_ah *ah;

	TRY(devices && devices[0] && (context = ibv_open_device(devices[0])));
	TRY(pd = ibv_alloc_pd(context));
	TRY(mr = ibv_reg_mr(pd, slots, sizeof(slots), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	TRY(cq = ibv_create_cq(context, WRITES, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex qp_attr = {
		.qp_type = IBV_QPT_DRIVER, .send_cq = cq, .recv_cq = cq, .cap = { WRITES, 1, 1, 1, 0 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	TRY(qp = efadv_create_qp_ex(context, &qp_attr, &srd, sizeof(srd)));

	/* Count writes that arrive, or writes that complete. The QP must not be running yet. */
	struct ibv_qp_attach_comp_cntr_attr counted = {
		.op_mask = waits ? IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE :
				   IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
	};
	TRY(counter = ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }));
	TRY(!(errno = ibv_qp_attach_comp_cntr(qp, counter, &counted)));
	move_to(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	move_to(qp, IBV_QPS_RTR, 0);
	move_to(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN);

	struct address peer, self = { .qp_num = qp->qp_num, .rkey = mr->rkey, .buffer = (uintptr_t)slots };
	int tcp = meet(waits, argv[2], argv[3]);

	TRY(!ibv_query_gid(context, 1, 0, &self.gid));
	/* EFA refuses RDMA from a peer for which the target has no AH, so the waiter answers last. */
	TRY(waits || write(tcp, &self, sizeof(self)) == sizeof(self));
	TRY(recv(tcp, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer));
	TRY(ah = ibv_create_ah(pd, &(struct ibv_ah_attr){ .grh.dgid = peer.gid, .is_global = 1, .port_num = 1 }));
	TRY(!waits || write(tcp, &self, sizeof(self)) == sizeof(self));

	if (!waits) {
		struct ibv_qp_ex *qpx = ibv_qp_to_qp_ex(qp);

		ibv_wr_start(qpx);
		qpx->wr_flags = IBV_SEND_SIGNALED;
		for (int i = 0; i < WRITES; i++) {
			snprintf(slots[i], sizeof(slots[i]), "message %d", i);
			ibv_wr_rdma_write(qpx, peer.rkey, peer.buffer + i * sizeof(slots[i]));
			ibv_wr_set_sge(qpx, mr->lkey, (uintptr_t)slots[i], sizeof(slots[i]));
			ibv_wr_set_ud_addr(qpx, ah, peer.qp_num, QKEY);
		}
		TRY(!(errno = ibv_wr_complete(qpx)));
	}

	/* Reading a counter is a load from memory, not a system call. */
	for (uint64_t done = 0, failed = 0; done < WRITES;) {
		TRY(!(errno = ibv_read_comp_cntr(counter, &done)));
		TRY(!(errno = ibv_read_err_comp_cntr(counter, &failed)));
		if (failed) {
			fputs("an RDMA write failed\n", stderr);
			return 1;
		}
	}
	printf("%s: the counter reached %d\n", waits ? "waiter" : "writer", WRITES);
	for (int i = 0; waits && i < WRITES; i++)
		printf("  %s\n", slots[i]);

	/* Keep the QP until the other side has seen its own count. */
	TRY(!shutdown(tcp, SHUT_WR) && !read(tcp, &(char){ 0 }, 1));
	return 0;
}
