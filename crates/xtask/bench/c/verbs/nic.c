/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "nic.h"

#include "measure.h"

enum { WQE_HEADER_BYTES = 32, CQE_FLAGS_OFFSET = 3 };

static bool is_send(enum traffic traffic, unsigned nth)
{
	return traffic == SENDS || (traffic == MIXED && nth % 2 == 0);
}

enum ibv_wc_opcode completion_opcode(enum traffic traffic, unsigned nth)
{
	if (traffic == UNSOLICITED)
		return IBV_WC_RECV_RDMA_WITH_IMM;
	return is_send(traffic, nth) ? IBV_WC_SEND : IBV_WC_RECV;
}

void post_requests(struct queues *queues, enum traffic traffic, unsigned count)
{
	struct ibv_send_wr send = queues->send_wrs[MAX_BATCH - 1], *bad_send;
	struct ibv_recv_wr recv = queues->recv_wrs[MAX_BATCH - 1], *bad_recv;

	for (unsigned i = 0; i < count && traffic != UNSOLICITED; i++) {
		struct ibv_qp *qp = queues->lanes[i % queues->lane_count].qp;

		send.wr_id = recv.wr_id = queues->first_id + i;
		if (is_send(traffic, i))
			REQUIRE(!ibv_post_send(qp, &send, &bad_send));
		else
			REQUIRE(!ibv_post_recv(qp, &recv, &bad_recv));
	}
}

static const uint8_t *expect_bytes(const uint8_t *bytes, const void *expected, size_t length)
{
	REQUIRE(!memcmp(bytes, expected, length));
	return bytes + length;
}

/* Checks the WQE's description of one buffer, and returns what follows it. */
static const uint8_t *expect_buffer(const uint8_t *bytes, uint32_t length, uint32_t key, uint64_t address)
{
	const struct {
		uint32_t length, key;
		uint64_t address;
	} buffer = { length, key, address };

	return expect_bytes(bytes, &buffer, sizeof(buffer));
}

static void check_payload(const struct queues *queues, const struct puppet_send *send)
{
	const struct request *request = &queues->request;
	const uint8_t *payload = send->bytes + WQE_HEADER_BYTES;
	uint32_t total = request->lengths[0] + request->lengths[1];

	REQUIRE(send->is_inline == request->is_inline);
	REQUIRE(send->length == (request->is_inline ? total : request->buffers));
	if (request->op != PUPPET_OP_SEND)
		payload = expect_buffer(payload, total, REMOTE_KEY, REMOTE_ADDRESS);
	for (unsigned i = 0; i < request->buffers; i++) {
		const struct ibv_sge *sge = &queues->sges[i];

		payload = request->is_inline ? expect_bytes(payload, queues->pieces[i].addr, sge->length) :
					       expect_buffer(payload, sge->length, sge->lkey, sge->addr);
	}
}

static struct puppet_cqe take_send(const struct queues *queues, struct puppet_qp *qp)
{
	struct puppet_send send;

	REQUIRE(puppet_take_send(qp, &send));
	REQUIRE(send.phase_ok && send.op == queues->request.op);
	REQUIRE(send.has_imm == queues->request.has_imm && (!send.has_imm || send.imm == IMMEDIATE));
	REQUIRE(send.ah == queues->ah_number && send.dest_qp_num == PEER_QP && send.qkey == QKEY);
	check_payload(queues, &send);
	return puppet_send_cqe(qp, &send);
}

static struct puppet_cqe take_recv(const struct queues *queues, struct puppet_qp *qp)
{
	struct puppet_recv recv;

	REQUIRE(puppet_take_recv(qp, &recv));
	REQUIRE(recv.descs[0].addr == queues->recv_sge.addr && recv.descs[0].length == MESSAGE_BYTES);
	REQUIRE(recv.descs[0].lkey_ctrl == (queues->recv_sge.lkey | PUPPET_RECV_FIRST | PUPPET_RECV_LAST));
	return puppet_recv_cqe(qp, &recv, MESSAGE_BYTES);
}

/* It has no request id, so its immediate data tells it from the others. */
static struct puppet_cqe unsolicited_write(const struct puppet_qp *qp, uint32_t imm)
{
	return (struct puppet_cqe){
		.queue = PUPPET_RECV_QUEUE,
		.op = PUPPET_OP_RDMA_WRITE,
		.qp_num = qp->qp_num,
		.has_imm = true,
		.unsolicited = true,
		.length = MESSAGE_BYTES,
		.imm = imm,
	};
}

void complete_requests(struct queues *queues, enum traffic traffic, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		unsigned lane = i % queues->lane_count;
		struct puppet_qp *qp = &queues->lanes[lane].puppet;
		struct puppet_cqe cqe = traffic == UNSOLICITED ? unsolicited_write(qp, queues->first_id + i) :
					is_send(traffic, i)    ? take_send(queues, qp) :
								 take_recv(queues, qp);
		/* A device ties each work queue to one sub-CQ. */
		unsigned work_queue = lane + (cqe.queue == PUPPET_RECV_QUEUE);

		cqe.ah = PEER_AH;
		cqe.src_qp_num = PEER_QP;
		puppet_write_cqe(&queues->puppet, work_queue % queues->puppet.sub_cqs, &cqe);
	}
}

uint8_t *phase_byte(const struct queues *queues, unsigned back)
{
	const struct puppet_cq *cq = &queues->puppet;

	REQUIRE(cq->sub_cqs == 1);
	return cq->ring + (cq->written[0] - 1 - back) % cq->depth * cq->entry_size + CQE_FLAGS_OFFSET;
}

void check_completions(const struct queues *queues, struct expected expected)
{
	bool unsolicited = expected.traffic == UNSOLICITED;
	uint16_t seen[ROUND] = { 0 };

	for (const struct ibv_wc *wc = queues->wcs; wc < queues->wcs + expected.count; wc++) {
		uint64_t nth = unsolicited ? be32toh(wc->imm_data) - (uint32_t)queues->first_id :
					     wc->wr_id - queues->first_id;
		enum ibv_wc_opcode opcode = completion_opcode(expected.traffic, nth);

		REQUIRE(nth < expected.distinct_ids && ++seen[nth] <= expected.count / expected.distinct_ids);
		/* The C provider reports an RDMA read as a send, so only a write differs. */
		if (queues->request.op == PUPPET_OP_RDMA_WRITE)
			opcode = IBV_WC_RDMA_WRITE;
		REQUIRE(wc->status == IBV_WC_SUCCESS && wc->opcode == opcode && !(unsolicited && wc->wr_id));
		REQUIRE(!expected.has_qp_num || wc->qp_num == queues->lanes[nth % queues->lane_count].qp->qp_num);
		if (expected.has_sender && (opcode & IBV_WC_RECV))
			REQUIRE(wc->byte_len == MESSAGE_BYTES && wc->src_qp == PEER_QP && wc->slid == PEER_AH &&
				wc->wc_flags == (unsolicited ? IBV_WC_WITH_IMM : 0));
	}
}
