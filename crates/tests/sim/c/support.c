/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "support.h"

struct ibv_ah *ah_to(const struct rig *from, const struct rig *to)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(to->context, 1, 0, &attr.grh.dgid));
	return MUST(ibv_create_ah(from->pd, &attr));
}

void send_to(const struct rig *from, uint32_t qp_num, uint64_t id, uint32_t length)
{
	CHECK_OK(post_send(from->qp, id, sge_at(from->mr, 0, length), from->ah, qp_num));
}

void receive(const struct rig *end, uint64_t id, uint32_t length)
{
	CHECK_OK(post_recv(end->qp, id, sge_at(end->mr, 0, length)));
}

void rdma(const struct rig *from, const struct rig *to, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(from->qp);
	uint64_t remote = (uintptr_t)to->memory;

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, to->mr->rkey, remote);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, to->mr->rkey, remote);
	else
		ibv_wr_rdma_write_imm(qp, to->mr->rkey, remote, 0x1234abcd);
	ibv_wr_set_sge(qp, from->mr->lkey, (uintptr_t)from->memory, length);
	ibv_wr_set_ud_addr(qp, from->ah, to->qp->qp_num, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qp));
}

struct ibv_wc expect_at(const char *file, int line, const struct rig *end, enum status status)
{
	struct ibv_wc wc = wait_wc(end->cq);

	check_eq_at(file, line, "the device's status", wc.vendor_err, status);
	return wc;
}

void settle(const struct rig *end)
{
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(end->context, 1, &port));
}

uint64_t count_of(struct ibv_comp_cntr *counter)
{
	uint64_t value;

	CHECK_OK(ibv_read_comp_cntr(counter, &value));
	return value;
}

void shell(const char *command)
{
	if (system(command))
		FAIL("`%s` failed", command);
}

void ctl(const char *words)
{
	char command[256];

	snprintf(command, sizeof(command), "\"$EFA_TEST_SIM\" ctl %s", words);
	shell(command);
}

static uint64_t read_counter(const char *folder, const char *name)
{
	unsigned long long value;
	char path[256];

	snprintf(path, sizeof(path), "%s%s", folder, name);
	FILE *file = MUST(fopen(path, "r"));

	CHECK_EQ(fscanf(file, "%llu", &value), 1);
	fclose(file);
	return value;
}

uint64_t port_counter(const char *name)
{
	return read_counter(PORT_COUNTERS, name);
}

uint64_t driver_counter(const char *name)
{
	return read_counter("/sys/class/infiniband/rdmap79s0/hw_counters/", name);
}

struct rings rings_of(const struct rig *end)
{
	struct rings rings = { 0 };

	CHECK_OK(efadv_query_qp_wqs(end->qp, &rings.sq, &rings.rq, sizeof(rings.sq)));
	return rings;
}

void plain_wqe(const struct rig *end, uint8_t wqe[64])
{
	/* Meta descriptor, first, last, signalled; then the destination, the AH and the qkey. */
	uint32_t words[16] = { 0x1c800000, end->qp->qp_num, 0, ah_number(end->ah), TEST_QKEY };

	memcpy(wqe, words, sizeof(words));
}

void post_raw(const struct rig *end, const uint8_t wqe[64])
{
	struct rings rings = rings_of(end);

	memcpy(rings.sq.buffer, wqe, 64);
	ring(rings.sq.doorbell, 1);
}

void ring(uint32_t *doorbell, uint32_t value)
{
	__atomic_store_n(doorbell, value, __ATOMIC_RELEASE);
}
