/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* One CQ and its QPs, the NIC that serves them, and a record of what became of each request. */
#ifndef WORLD_H
#define WORLD_H

#include "rig.h"

/* The tags of every case. Small tables keep the provider's loops short. */
#define SMALL_DEVICE " max_qp=4 qp_number_reuse=true "

/* The depth of every work queue. */
enum { DEPTH = 16 };

enum side { SEND, RECV };
enum locking { LOCKED, SINGLE_THREADED_CQ, THREAD_DOMAIN };

/* What the NIC does with a request. One that stays in flight shows up credit that was not earned. */
enum fate { COMPLETES, IS_FLUSHED, STAYS_IN_FLIGHT };

struct queue_pair {
	struct ibv_qp *qp;
	struct puppet_qp nic;
	/* Goes up when a reset or a destruction starts. Requests of earlier ones need not complete. */
	unsigned int incarnation;
	/* A reset overlaps its posts, so they may fail and its rings mean nothing. */
	bool unsettled;
};

extern struct world {
	struct ibv_cq_ex *cqx;
	struct ibv_cq *cq;
	struct puppet_cq ring;
	struct ibv_ah *ah;
	/* The QP on which the posting operations work. */
	struct queue_pair shared;
	/* For each strand, the QP that it may create, reset or destroy. */
	struct queue_pair own[2];
} world;

/* Opens the device, once for all the worlds that follow. */
void world_open(enum locking locking);
/* Makes a CQ without QPs. A tight one has no more entries than one work queue can fill. */
void world_begin(bool tight);
/* Drains the CQ, and checks that each live request has completed once or is still in flight. */
void world_check_completions(void);
/* Checks that each queue has room for exactly its depth, less the requests in flight. */
void world_check_credit(void);
/* Destroys the QPs and the CQ. */
void world_end(void);

/* These leave the QP ready to send. */
void create_qp(struct queue_pair *pair);
void reset_qp(struct queue_pair *pair);
void destroy_qp(struct queue_pair *pair);

/* Records a request that is about to be posted, and returns its wr_id. */
uint64_t new_request(struct queue_pair *pair, enum side side, enum fate fate);
/* The buffer address by which the NIC tells which request it has been given. */
uint64_t address_of(uint64_t wr_id);
/* Records the outcome of posting a request. */
void note_posted(uint64_t wr_id, int error);
/* Posts a list of `count` requests. Returns the error. */
int post_list(struct queue_pair *pair, enum side side, enum fate fate, unsigned int count);

/* As the NIC: takes what the doorbells announce, and completes the requests that should. */
void serve(struct queue_pair *pair);

/* Records a completion that a poll returned. */
void note_completion(const struct ibv_wc *wc);
/* Calls ibv_poll_cq for up to `batch` completions, and records them. Returns whether the CQ was empty. */
bool poll_once(int batch);

#endif
