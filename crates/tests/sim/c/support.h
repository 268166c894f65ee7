/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * What the device's own cases share. A case's tags are options of `efa-sim run`, except that
 * KEY=VALUE sets a profile key, and what follows "=>" must be reported as a violation.
 * The tag "manual" leaves a case to a test of its own.
 */
#ifndef SUPPORT_H
#define SUPPORT_H

#include "rig.h"

#define MEMORY (4 << 20)

enum status {
	OK, FLUSHED, QP_ERROR, UNSUPPORTED_OP, BAD_AH, BAD_LKEY, TOO_LONG, BAD_RKEY, ABORTED,
	BAD_DEST_QP, RNR, RECV_TOO_SHORT, BAD_RESPONSE, UNRESPONSIVE, UNKNOWN_PEER, UNREACHABLE,
	FEATURE_MISMATCH = 18,
};

/* One end of a conversation: a rig with room for large transfers. */
#define END(...) RIG(.mr_bytes = MEMORY, __VA_ARGS__)
/* An AH in `from` for the device of `to`. */
struct ibv_ah *ah_to(const struct rig *from, const struct rig *to);

void send_to(const struct rig *from, uint32_t qp_num, uint64_t id, uint32_t length);
void receive(const struct rig *end, uint64_t id, uint32_t length);
/* Between the starts of the two ends' memory. */
void rdma(const struct rig *from, const struct rig *to, enum ibv_wr_opcode opcode, uint32_t length);
/* Waits for a completion, which must have this device status. */
#define EXPECT(end, status) expect_at(__FILE__, __LINE__, (end), (status))
struct ibv_wc expect_at(const char *file, int line, const struct rig *end, enum status status);
/* Returns once the device has looked at every doorbell: it does so before each command. */
void settle(const struct rig *end);
uint64_t count_of(struct ibv_comp_cntr *counter);

/* Runs a shell command, which must succeed. $EFA_TEST_SIM names efa-sim. */
void shell(const char *command);
/* Runs `efa-sim ctl` with these words, on the run that the case is part of. */
void ctl(const char *words);

/* The hw_counters of the first device's port, and those of its driver. */
#define PORT_COUNTERS "/sys/class/infiniband/rdmap79s0/ports/1/hw_counters/"
uint64_t port_counter(const char *name);
uint64_t driver_counter(const char *name);

/* The rings themselves. */
struct rings {
	struct efadv_wq_attr sq, rq;
};
struct rings rings_of(const struct rig *end);
/* The first lap's valid WQE for an empty send to the QP itself. */
void plain_wqe(const struct rig *end, uint8_t wqe[64]);
/* Writes the QP's first WQE, and rings the doorbell. */
void post_raw(const struct rig *end, const uint8_t wqe[64]);
void ring(uint32_t *doorbell, uint32_t value);

#endif
