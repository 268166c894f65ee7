/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Plays the NIC for libfabric, under `efa-sim run --passive`. With efa-sim's own NIC, the order of
 * the completions and the number of empty polls would depend on the scheduler, and so would the counts.
 */
#ifndef DELIVERY_H
#define DELIVERY_H

#include <infiniband/verbs.h>

/* Takes on the QP of an endpoint. There must be two, with one CQ and no traffic yet. */
void attach_qp(struct ibv_qp *qp);

/* Carries every posted send to its receive, and writes the receive's completion and then the send's. */
void deliver_messages(void);

#endif
