/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "puppet.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the device's formats are little-endian");

struct wqe_header {
	uint16_t req_id;
	uint8_t kind;  /* 3:0 op, 4 has imm, 5 inline */
	uint8_t flags; /* 0 phase */
	uint16_t dest_qp_num, length;
	uint32_t imm;
	uint16_t ah, hints;
	uint32_t qkey;
	uint8_t reserved[6];
	uint8_t req_id_high[6];
};

struct wire_cqe {
	uint16_t req_id;
	uint8_t status;
	uint8_t flags; /* 0 phase, 2:1 queue, 3 has imm, 6:4 op, 7 unsolicited */
	uint16_t qp_num;
	union {
		uint8_t req_id_high[6];
		struct {
			uint16_t length, ah, src_qp_num;
		};
	};
	uint32_t imm;
	union {
		uint16_t length_high;
		uint8_t sgid[16];
	};
};

_Static_assert(sizeof(struct wqe_header) == 32, "send WQE header");
_Static_assert(sizeof(struct wire_cqe) == 32, "completion entry");
_Static_assert(sizeof(struct puppet_recv_desc) == 16, "receive descriptor");

/* Providers map a CQ read-only and the rest write-only; the device needs the opposite. */
static int unprotect(void *start, size_t length)
{
	size_t in_page = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);

	if (!start || !length)
		return 0;
	return mprotect((char *)start - in_page, in_page + length, PROT_READ | PROT_WRITE) ? errno : 0;
}

int puppet_cq_attach(struct puppet_cq *puppet, struct ibv_cq *cq, unsigned sub_cqs)
{
	struct efadv_cq_attr attr = { 0 };
	int err = efadv_query_cq(cq, &attr, sizeof(attr));

	if (err)
		return err;
	if (!attr.buffer || attr.entry_size > sizeof(struct wire_cqe) || !sub_cqs ||
	    sub_cqs > PUPPET_MAX_SUB_CQS)
		return EINVAL;
	*puppet = (struct puppet_cq){
		.ring = attr.buffer,
		.entry_size = attr.entry_size,
		.depth = attr.num_entries,
		.sub_cqs = sub_cqs,
		.doorbell = attr.doorbell,
	};
	err = unprotect(attr.buffer, (size_t)attr.entry_size * attr.num_entries * sub_cqs);
	return err ? err : unprotect(attr.doorbell, sizeof(*attr.doorbell));
}

static int attach_wq(struct puppet_wq *wq, const struct efadv_wq_attr *attr)
{
	int err = unprotect(attr->buffer, (size_t)attr->entry_size * attr->num_entries);

	*wq = (struct puppet_wq){
		.ring = attr->buffer,
		.entry_size = attr->entry_size,
		.depth = attr->num_entries,
		.max_batch = attr->max_batch,
		.doorbell = attr->doorbell,
	};
	return err ? err : unprotect(attr->doorbell, sizeof(*attr->doorbell));
}

int puppet_qp_attach(struct puppet_qp *puppet, struct ibv_qp *qp)
{
	struct efadv_wq_attr sq = { 0 }, rq = { 0 };
	int err = efadv_query_qp_wqs(qp, &sq, &rq, sizeof(sq));

	if (err)
		return err;
	if (sq.entry_size > PUPPET_MAX_WQE_BYTES)
		return EINVAL;
	puppet->qp_num = qp->qp_num;
	puppet->id64 = sq.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID;
	err = attach_wq(&puppet->sq, &sq);
	return err ? err : attach_wq(&puppet->rq, &rq);
}

static void reset_wq(struct puppet_wq *wq)
{
	wq->taken = 0;
	if (wq->doorbell)
		__atomic_store_n(wq->doorbell, 0, __ATOMIC_RELEASE);
}

void puppet_qp_reset(struct puppet_qp *qp)
{
	reset_wq(&qp->sq);
	reset_wq(&qp->rq);
}

uint32_t puppet_doorbell(const uint32_t *doorbell)
{
	return __atomic_load_n(doorbell, __ATOMIC_ACQUIRE);
}

unsigned puppet_pending(const struct puppet_wq *wq)
{
	return wq->doorbell ? (uint16_t)(puppet_doorbell(wq->doorbell) - wq->taken) : 0;
}

static const uint8_t *slot(const struct puppet_wq *wq, uint32_t count)
{
	return wq->ring + (size_t)(count & (wq->depth - 1)) * wq->entry_size;
}

bool puppet_take_send(struct puppet_qp *qp, struct puppet_send *send)
{
	struct puppet_wq *sq = &qp->sq;
	bool odd_lap = sq->taken & sq->depth;
	struct wqe_header header;
	uint64_t req_id_high = 0;

	if (!puppet_pending(sq))
		return false;
	memset(send->bytes, 0, sizeof(send->bytes));
	memcpy(send->bytes, slot(sq, sq->taken++), sq->entry_size);
	memcpy(&header, send->bytes, sizeof(header));
	memcpy(&req_id_high, header.req_id_high, sizeof(header.req_id_high));

	send->req_id = req_id_high << 16 | header.req_id;
	send->op = header.kind & 0xf;
	send->has_imm = header.kind & 0x10;
	send->is_inline = header.kind & 0x20;
	send->phase_ok = (header.flags & 1) == odd_lap;
	send->dest_qp_num = header.dest_qp_num;
	send->ah = header.ah;
	send->length = header.length;
	send->imm = header.imm;
	send->qkey = header.qkey;
	return true;
}

bool puppet_take_recv(struct puppet_qp *qp, struct puppet_recv *recv)
{
	struct puppet_wq *rq = &qp->rq;
	unsigned pending = puppet_pending(rq);

	for (unsigned i = 0; i < pending && i < PUPPET_MAX_RECV_SGES; i++) {
		memcpy(&recv->descs[i], slot(rq, rq->taken + i), sizeof(recv->descs[i]));
		if (recv->descs[i].lkey_ctrl & PUPPET_RECV_LAST) {
			recv->req_id = recv->descs[0].req_id;
			recv->count = i + 1;
			rq->taken += recv->count;
			return true;
		}
	}
	return false;
}

struct puppet_cqe puppet_send_cqe(const struct puppet_qp *qp, const struct puppet_send *send)
{
	return (struct puppet_cqe){
		.queue = PUPPET_SEND_QUEUE,
		.op = send->op,
		.req_id = send->req_id,
		.qp_num = qp->qp_num,
	};
}

struct puppet_cqe puppet_recv_cqe(const struct puppet_qp *qp, const struct puppet_recv *recv,
				  uint32_t length)
{
	return (struct puppet_cqe){
		.queue = PUPPET_RECV_QUEUE,
		.op = PUPPET_OP_SEND,
		.req_id = recv->req_id,
		.qp_num = qp->qp_num,
		.length = length,
	};
}

void puppet_write_raw(struct puppet_cq *cq, unsigned sub_cq, const uint8_t *entry)
{
	const size_t flags = offsetof(struct wire_cqe, flags);

	assert(sub_cq < cq->sub_cqs);
	uint32_t count = cq->written[sub_cq]++;
	size_t index = (size_t)sub_cq * cq->depth + (count & (cq->depth - 1));
	uint8_t *target = cq->ring + index * cq->entry_size;
	uint8_t phase = !(count & cq->depth);

	memcpy(target, entry, flags);
	memcpy(target + flags + 1, entry + flags + 1, cq->entry_size - flags - 1);
	__atomic_store_n(target + flags, (entry[flags] & ~1) | phase, __ATOMIC_RELEASE);
}

void puppet_write_cqe(struct puppet_cq *cq, unsigned sub_cq, const struct puppet_cqe *cqe)
{
	struct wire_cqe wire;

	memset(&wire, 0, sizeof(wire));
	wire.req_id = cqe->req_id;
	wire.status = cqe->status;
	wire.flags = (cqe->queue & 3) << 1 | cqe->has_imm << 3 | (cqe->op & 7) << 4 |
		     cqe->unsolicited << 7;
	wire.qp_num = cqe->qp_num;
	if (cqe->queue == PUPPET_SEND_QUEUE) {
		uint64_t req_id_high = cqe->req_id >> 16;

		memcpy(wire.req_id_high, &req_id_high, sizeof(wire.req_id_high));
	} else {
		wire.length = cqe->length;
		wire.ah = cqe->ah;
		wire.src_qp_num = cqe->src_qp_num;
		wire.imm = cqe->imm;
		if (cqe->sgid)
			memcpy(wire.sgid, cqe->sgid->raw, sizeof(wire.sgid));
		if (cqe->op == PUPPET_OP_RDMA_WRITE)
			wire.length_high = cqe->length >> 16;
	}
	puppet_write_raw(cq, sub_cq, (const uint8_t *)&wire);
}

unsigned puppet_complete_sends(struct puppet_qp *qp, struct puppet_cq *cq, unsigned sub_cq)
{
	struct puppet_send send;
	unsigned count;

	for (count = 0; puppet_take_send(qp, &send); count++) {
		struct puppet_cqe cqe = puppet_send_cqe(qp, &send);

		puppet_write_cqe(cq, sub_cq, &cqe);
	}
	return count;
}

unsigned puppet_complete_recvs(struct puppet_qp *qp, struct puppet_cq *cq, unsigned sub_cq,
			       uint32_t length)
{
	struct puppet_recv recv;
	unsigned count;

	for (count = 0; puppet_take_recv(qp, &recv); count++) {
		struct puppet_cqe cqe = puppet_recv_cqe(qp, &recv, length);

		puppet_write_cqe(cq, sub_cq, &cqe);
	}
	return count;
}
