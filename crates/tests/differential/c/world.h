/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * What the generator has made, and what it knows as the device. It knows enough to stay where the
 * C provider's behaviour is defined; each such limit has a comment that starts with "Avoided:".
 */
#ifndef WORLD_H
#define WORLD_H

#include "doorbell.h"
#include "harness.h"
#include "puppet.h"
#include "random.h"
#include "record.h"

enum { PDS = 5, TDS = 2, MRS = 3, AHS = 3, CQS = 4, QPS = 6, COUNTERS = 3 };

/* Memory at a fixed address, so that it reads the same in both transcripts. */
#define ARENA ((uint8_t *)0x200000000000)
#define ARENA_BYTES (1 << 20)

struct request {
	uint64_t id;
	enum puppet_op op;
	bool is_direct;
};

struct queue {
	struct doorbell doorbell;
	struct qp *qp;
	struct cq *cq;
	uint32_t depth;
	/* The requests that the device has taken from the ring and not yet completed. */
	struct request *requests;
	uint32_t pending;
	/* A bit for each 16-bit id that one of those requests has. */
	uint8_t ids_in_use[(UINT16_MAX + 1) / 8];
};

/* A completion that the device has written and no poll has consumed. */
struct entry {
	/* The QP that a poll will credit, or NULL if the entry is stale. */
	struct qp *qp;
	uint64_t qp_serial;
	uint32_t queue_depth;
	uint16_t qp_num;
	bool is_send, has_generation;
	/* It was written after its QP was destroyed or reset; its request did not come through the verbs. */
	bool is_late, is_direct;
};

struct cq {
	struct ibv_cq *verbs;
	/* NULL unless the CQ is extended. */
	struct ibv_cq_ex *ex;
	struct puppet_cq puppet;
	struct doorbell doorbell;
	void *external_memory;
	size_t external_bytes;
	struct entry *entries;
	uint32_t consumed[PUPPET_MAX_SUB_CQS];
	unsigned turn;
	bool in_session;
};

/* All that goes into creating a QP. */
struct qp_recipe {
	struct ibv_qp_init_attr_ex attr;
	struct efadv_qp_init_attr efa;
};

struct qp {
	struct ibv_qp *verbs;
	struct ibv_qp_ex *ex;
	struct ibv_qp_cap cap;
	struct qp_recipe recipe;
	struct puppet_qp puppet;
	struct queue send, recv;
	uint64_t serial;
	uint32_t unpolled;
	/* It was reset in a state after which the C provider cannot post correctly. */
	bool spent;
	/* The application writes its send WQEs itself, until the next reset. */
	bool posts_directly;
	/* It got a late entry, after which C lets the send queue hold more than its depth. */
	bool has_false_credit;
};

struct world {
	struct ibv_context *context;
	struct ibv_device_attr device;
	struct efadv_device_attr efa;
	unsigned sub_cqs;
	/* In an endurance run the first QP is never reset or destroyed, and gets most of the traffic. */
	bool endurance;
	int dmabuf;
	struct ibv_comp_channel *channel;
	/* The first PD and AH last the whole run. */
	struct ibv_pd *pds[PDS];
	bool is_parent[PDS];
	struct ibv_td *tds[TDS];
	struct ibv_mr *mrs[MRS];
	struct ibv_ah *ahs[AHS];
	struct ibv_comp_cntr *counters[COUNTERS];
	struct cq *cqs[CQS];
	struct qp *qps[QPS];
	/* How many times a QP was created or reset. */
	uint64_t incarnations;
};

extern struct world world;

/* Any element of an array. */
#define ANY(array) ((array)[below(ARRAY_SIZE(array))])
/* Mostly `valid`; once in `times`, `invalid`. */
#define RARELY(times, invalid, valid) (one_in(times) ? (uint64_t)(invalid) : (uint64_t)(valid))
/* Mostly 0; once in `times`, a mask with one of its low `bits` set. */
#define STRAY_BIT(times, bits) RARELY(times, UINT64_C(1) << below(bits), 0)

/* Keeps an address that the generator chose. Any other differs between runs, and becomes 1. */
static inline uint64_t stable_address(uint64_t address)
{
	return address < ARENA_BYTES || address - (uintptr_t)ARENA < ARENA_BYTES ? address : 1;
}

static inline bool device_has(uint32_t capability)
{
	return world.efa.device_caps & capability;
}

static inline bool has_short_ids(const struct queue *queue)
{
	return queue == &queue->qp->recv || !queue->qp->puppet.id64;
}

/* device.c */
void device_add_cq(struct cq *cq);
void device_add_qp(struct qp *qp);
/* Takes sends that the application has written to the ring itself. */
void device_accept_direct_sends(struct qp *qp);
void device_note_stray_stores(const struct qp *qp);

/* completions.c */
void device_reset_qp(struct qp *qp);
void device_remove_qp(struct qp *qp);
void device_complete(struct queue *queue);
void device_write_unsolicited(struct qp *qp);
/* Completes a request that was in flight when its QP was destroyed or reset. */
void device_complete_late(void);
void device_remove_cq(const struct cq *cq);
/* The entry that the next poll must consume, or NULL. */
const struct entry *device_consume(struct cq *cq);
/* Whether C would take a waiting completion of an earlier QP for one of this. */
bool device_would_confuse(const struct qp *qp);

/* domains.c: each step picks an element of `world`, and creates an object if it is NULL or else tries to destroy it. */
struct ibv_pd *any_pd(void);
struct ibv_ah *any_ah(void);
void step_pd(void);
void step_td(void);
void step_mr(void);
void step_ah(void);
void step_counter(void);
void step_use_counter(void);
void destroy_domains(void);

/* cq.c */
void create_cq(int place);
void destroy_cq(int place);
void step_cq(void);
void step_notify(void);

/* qp.c */
struct qp *any_qp(void);
void create_qp(int place);
void destroy_qp(int place);
void step_qp(void);
void step_modify_qp(void);

/* post.c */
void post_sends(struct qp *qp);
void post_session(struct qp *qp);
void post_recvs(struct qp *qp);

/* poll.c */
void poll_any_way(struct cq *cq);

/* query.c */
void step_query(void);
void describe_cq(struct cq *cq);
void describe_qp(struct qp *qp);

/* sabotage.c: makes the provider wrong in the named way, to show that the comparison notices. */
void sabotage(const char *name);

#endif
