/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Lets a program play the NIC under `efa-sim run --passive`: read what the provider posted, and
 * write the completions that it will poll. It uses only public efadv queries, so it works on any
 * provider. A puppet is valid until its CQ or QP is destroyed, and needs no clean-up.
 */
#ifndef PUPPET_H
#define PUPPET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <infiniband/efadv.h>

enum { PUPPET_MAX_SUB_CQS = 8, PUPPET_MAX_WQE_BYTES = 128, PUPPET_MAX_RECV_SGES = 8 };

/* The device's own codes. */
enum puppet_queue { PUPPET_SEND_QUEUE = 1, PUPPET_RECV_QUEUE = 2 };
enum puppet_op { PUPPET_OP_SEND = 0, PUPPET_OP_RDMA_READ = 1, PUPPET_OP_RDMA_WRITE = 2 };

struct puppet_cq {
	uint8_t *ring;
	uint32_t entry_size;
	uint32_t depth; /* of one sub-CQ */
	unsigned sub_cqs;
	uint32_t *doorbell; /* NULL if the CQ has none */
	uint32_t written[PUPPET_MAX_SUB_CQS];
};

struct puppet_wq {
	uint8_t *ring;
	uint32_t entry_size;
	uint32_t depth; /* in WQEs, or in receive descriptors */
	uint32_t max_batch;
	uint32_t *doorbell;
	uint32_t taken;
};

struct puppet_qp {
	uint16_t qp_num;
	bool id64; /* sends carry 64-bit request ids */
	struct puppet_wq sq, rq;
};

/* A send WQE: its bytes, zero-padded, and the fields of its header. */
struct puppet_send {
	uint8_t bytes[PUPPET_MAX_WQE_BYTES];
	uint64_t req_id;
	enum puppet_op op;
	bool phase_ok; /* the phase bit is that of the ring's current lap */
	bool has_imm, is_inline;
	uint16_t dest_qp_num, ah;
	uint16_t length; /* inline bytes, or the number of SGEs */
	uint32_t imm, qkey;
};

/* A receive descriptor, as it lies in the ring. */
struct puppet_recv_desc {
	uint64_t addr;
	uint16_t req_id;
	uint16_t length;
	uint32_t lkey_ctrl;
};

#define PUPPET_RECV_LKEY 0x00ffffffu
#define PUPPET_RECV_FIRST (1u << 30)
#define PUPPET_RECV_LAST (1u << 31)

/* A receive request: its descriptors, up to the one marked last. */
struct puppet_recv {
	uint16_t req_id;
	unsigned count;
	struct puppet_recv_desc descs[PUPPET_MAX_RECV_SGES];
};

/* A completion. Nothing is validated, so a test can describe one that no device would write. */
struct puppet_cqe {
	enum puppet_queue queue;
	enum puppet_op op;
	uint64_t req_id; /* bits 16-63 are written for a send only */
	uint16_t qp_num;
	uint8_t status; /* the device's code; 0 is success */
	bool has_imm, unsolicited;
	/* The rest is not written for a send. */
	uint32_t length; /* bits 16-31 are written for an RDMA write only */
	uint16_t ah, src_qp_num;
	uint32_t imm; /* host order */
	const union ibv_gid *sgid; /* optional; shares its bytes with the length's upper half */
};

/*
 * These two return 0 or an errno. No verb reports the number of sub-CQs, so the caller gives that
 * of its profile. They make the rings and doorbells readable and writable.
 */
int puppet_cq_attach(struct puppet_cq *puppet, struct ibv_cq *cq, unsigned sub_cqs);
int puppet_qp_attach(struct puppet_qp *puppet, struct ibv_qp *qp);

/* Starts both queues again from slot 0 and clears their doorbells, as a move to RESET does. */
void puppet_qp_reset(struct puppet_qp *qp);

/* The last value written to a doorbell. */
uint32_t puppet_doorbell(const uint32_t *doorbell);

/* How many entries the doorbell has announced that were not taken yet. */
unsigned puppet_pending(const struct puppet_wq *wq);

/* Take the next request that the doorbell has announced. False if there is none. */
bool puppet_take_send(struct puppet_qp *qp, struct puppet_send *send);
bool puppet_take_recv(struct puppet_qp *qp, struct puppet_recv *recv);

/* The successful completion of a request, for the caller to write as it is or to alter. */
struct puppet_cqe puppet_send_cqe(const struct puppet_qp *qp, const struct puppet_send *send);
struct puppet_cqe puppet_recv_cqe(const struct puppet_qp *qp, const struct puppet_recv *recv,
				  uint32_t length);

/*
 * Appends an entry to a sub-CQ with the phase of its lap, the flags byte last. Providers accept any
 * queue's entries on any sub-CQ. As on a device, nothing stops it from overrunning unpolled entries.
 */
void puppet_write_cqe(struct puppet_cq *cq, unsigned sub_cq, const struct puppet_cqe *cqe);

/* The same for the cq->entry_size raw bytes at `entry`; only their phase bit is replaced. */
void puppet_write_raw(struct puppet_cq *cq, unsigned sub_cq, const uint8_t *entry);

/* Complete every pending request successfully, in order, and return how many there were. */
unsigned puppet_complete_sends(struct puppet_qp *qp, struct puppet_cq *cq, unsigned sub_cq);
unsigned puppet_complete_recvs(struct puppet_qp *qp, struct puppet_cq *cq, unsigned sub_cq,
			       uint32_t length);

#endif
