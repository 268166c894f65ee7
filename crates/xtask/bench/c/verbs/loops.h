/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The timed loops. Each does one round of operations through the public API. */
#ifndef LOOPS_H
#define LOOPS_H

#include "nic.h"

/* What a loop does, which decides the untimed work before and after a round. */
enum loop_kind {
	POSTS_SESSIONS, /* with ibv_wr_start() */
	POSTS_LISTS, /* with ibv_post_send() or ibv_post_recv() */
	POLLS, /* a CQ that holds the whole round's completions */
	POLLS_ALONE, /* CQs that show one completion at a time */
	POLLS_NOTHING,
	MESSAGES, /* posts a receive and a send, and then polls each one's CQ as POLLS_ALONE does */
	READS_COUNTER,
};

/* Which fields of a completion a loop reads. */
enum reader {
	/* All that ibv_poll_cq() fills in. */
	WHOLE_WC,
	/* The opcode, and for a receive its length, flags and sender. */
	PLAIN_FIELDS,
	/* Those, the QP number and any immediate data, as a client does that expects any traffic. */
	CLIENT_FIELDS,
	/* What libfabric reads on its `efa` and `efa-direct` fabrics. */
	EFA_FIELDS,
	EFA_DIRECT_FIELDS,
};

enum { COUNTER_VALUE = 42 };

struct loop {
	const char *name;
	/* The argument is a `struct visits` for POLLS_ALONE and MESSAGES, and otherwise a `struct queues`. */
	void (*run)(void *argument);
	/* The same for one batch in place of a round. A `struct visits` sets its own count. */
	void (*run_batch)(void *argument);
	enum loop_kind kind;
	enum traffic traffic;
	unsigned batch;
	unsigned max_inline_data;
	struct request request;
	bool list_setters; /* a session uses ibv_wr_set_sge_list() and ibv_wr_set_inline_data_list() */
	enum reader reader;
};

/* The polls of a POLLS_ALONE or MESSAGES loop, each of which finds one completion. */
struct visits {
	unsigned count;
	struct visit {
		struct ibv_cq_ex *cq;
		uint8_t *reveals; /* before this poll, the loop flips the phase bit in this byte */
	} list[ROUND];
	struct ibv_wc wcs[ROUND + MAX_BATCH];
	struct queues *sender, *receiver; /* where a MESSAGES loop posts */
};

/* Returns NULL if there is no such loop. */
const struct loop *find_loop(const char *name);

/* The queues that a loop needs. */
struct queue_shape loop_shape(const struct loop *loop, unsigned qps, bool thread_domain);

/* A function that is compiled anew for each caller's constant arguments. */
#define TEMPLATE static inline __attribute__((always_inline))

#endif
