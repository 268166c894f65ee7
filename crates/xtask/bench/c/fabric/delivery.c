/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "delivery.h"

#include "harness.h"
#include "puppet.h"

enum { ENDPOINTS = 2, WQE_HEADER_BYTES = 32, MAX_MESSAGE_BYTES = 1024 };

static struct puppet_qp qps[ENDPOINTS];
static unsigned qp_count;
static struct puppet_cq cq;

void attach_qp(struct ibv_qp *qp)
{
	CHECK(qp_count < ENDPOINTS);
	CHECK_OK(puppet_qp_attach(&qps[qp_count++], qp));
	CHECK_OK(puppet_cq_attach(&cq, qp->send_cq, 1));
}

/* Copies a send's data into `message`, and returns its length. */
static uint32_t gather(const struct puppet_send *send, uint8_t *message)
{
	const uint8_t *payload = send->bytes + WQE_HEADER_BYTES;
	struct {
		uint32_t length, key;
		uint64_t address;
	} buffer;
	uint32_t length = 0;

	if (send->is_inline) {
		memcpy(message, payload, send->length);
		return send->length;
	}
	for (unsigned i = 0; i < send->length; i++, length += buffer.length) {
		memcpy(&buffer, payload + i * sizeof(buffer), sizeof(buffer));
		CHECK(length + buffer.length <= MAX_MESSAGE_BYTES);
		memcpy(message + length, (void *)(uintptr_t)buffer.address, buffer.length);
	}
	return length;
}

static void deliver(const struct puppet_qp *from, const struct puppet_send *send, struct puppet_qp *to)
{
	uint8_t message[MAX_MESSAGE_BYTES];
	uint32_t length = gather(send, message);
	struct puppet_recv recv;

	CHECK(send->op == PUPPET_OP_SEND && send->phase_ok && send->dest_qp_num == to->qp_num);
	CHECK(puppet_take_recv(to, &recv) && length <= recv.descs[0].length);
	memcpy((void *)(uintptr_t)recv.descs[0].addr, message, length);
	struct puppet_cqe received = puppet_recv_cqe(to, &recv, length), sent = puppet_send_cqe(from, send);

	/* Both endpoints are on one device, so the sender has the receiver's address handle. */
	received.ah = send->ah;
	received.src_qp_num = from->qp_num;
	puppet_write_cqe(&cq, 0, &received);
	puppet_write_cqe(&cq, 0, &sent);
}

void deliver_messages(void)
{
	struct puppet_send send;

	for (unsigned i = 0; i < ENDPOINTS; i++)
		while (puppet_take_send(&qps[i], &send))
			deliver(&qps[i], &send, &qps[!i]);
}
