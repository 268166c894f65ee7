/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Plays the NIC for libfabric, under `efa-sim run --passive`. With efa-sim's own NIC, the order of
 * the completions and the number of empty polls would depend on the scheduler, and so would the counts.
 */
#ifndef NIC_H
#define NIC_H

/* Takes on the endpoint that was just enabled. There must be two, with one CQ and no traffic yet. */
void attach_endpoint(void);

/* Carries every posted send to its receive, and writes the receive's completion and then the send's. */
void deliver_messages(void);

#endif
