/*
 * Endpoints for the device's own cases. A case's tags are options of `efa-sim run`, except that
 * KEY=VALUE sets a profile key, and what follows "=>" must be reported as a violation.
 * The tag "manual" leaves a case to a test of its own.
 */
#ifndef RIG_H
#define RIG_H

#include "cases.h"

#define MEMORY (4 << 20)

enum status {
	OK, FLUSHED, QP_ERROR, UNSUPPORTED_OP, BAD_AH, BAD_LKEY, TOO_LONG, BAD_RKEY, ABORTED,
	BAD_DEST_QP, RNR, RECV_TOO_SHORT, BAD_RESPONSE, UNRESPONSIVE, UNKNOWN_PEER, UNREACHABLE,
	FEATURE_MISMATCH = 18,
};

/* Zeros give an SRD QP of depth 64 on the first device, which retries for ever. */
struct wishes {
	int device, depth, cq_depth, inline_size;
	bool datagram, limit_retries, with_channel;
	uint8_t retries;
	uint32_t efa_flags;
	/* A counter to attach, for these operations. */
	uint32_t counted;
};

/* A QP with its own context, PD, CQ and memory, and an AH for its own device. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_comp_cntr *counter;
	uint8_t *memory;
};

struct end make_end(struct wishes wishes);
#define END(...) make_end((struct wishes){ __VA_ARGS__ })
/* An AH in `from` for the device of `to`. */
struct ibv_ah *ah_to(const struct end *from, const struct end *to);

void send_to(const struct end *from, uint32_t qp_num, uint64_t id, uint32_t length);
void receive(const struct end *end, uint64_t id, uint32_t length);
/* Between the starts of the two ends' memory. */
void rdma(const struct end *from, const struct end *to, enum ibv_wr_opcode opcode, uint32_t length);
/* Waits for a completion, which must have this device status. */
#define EXPECT(end, status) expect_at(__FILE__, __LINE__, (end), (status))
struct ibv_wc expect_at(const char *file, int line, const struct end *end, enum status status);
/* Returns once the device has looked at every doorbell: it does so before each command. */
void settle(const struct end *end);
uint64_t count_of(struct ibv_comp_cntr *counter);

/* The rings themselves. */
struct rings {
	struct efadv_wq_attr sq, rq;
};
struct rings rings_of(const struct end *end);
/* The first lap's valid WQE for an empty send to the QP itself. */
void plain_wqe(const struct end *end, uint8_t wqe[64]);
/* Writes the QP's first WQE, and rings the doorbell. */
void post_raw(const struct end *end, const uint8_t wqe[64]);
void ring(uint32_t *doorbell, uint32_t value);

#endif
