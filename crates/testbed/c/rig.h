/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The fixture of the C tests. A rig is a context with one of each object that traffic needs, and
 * helpers that post to it and poll it. cases.h explains the tags of a case.
 */
#ifndef RIG_H
#define RIG_H

#include <endian.h>
#include <stddef.h>

#include "cases.h"
#include "puppet.h"

/* The case plays the NIC. */
#define PASSIVE " passive "
/* Device shapes: all, or those with 16-bit or 64-bit request ids. */
#define SHAPES " shape=id64,id16,id64-split,id16-split "
#define ID16_SHAPES " shape=id16,id16-split "
#define ID64_SHAPES " shape=id64,id64-split "
/*
 * Before release 59, a stale entry is reported only on a sub-CQ that some QP uses. One QP uses two,
 * and id64-split has three.
 */
#if RDMA_CORE_RELEASE >= 59
#define STALE_SHAPES SHAPES
#else
#define STALE_SHAPES " shape=id64,id16,id16-split "
#endif

/* A value of the device's profile, which Sim::device() exports. Booleans are 0 and 1. */
uint64_t setting(const char *key);

/* Marks the point after which the C provider is expected to fail. */
void trigger_fault(void);

/* The choices that pick a provider's data-path functions. New rigs are built to match. */
extern struct variant {
	bool thread_domain;
	bool wqe128;	/* 128-byte WQEs, not 64-byte ones */
	bool extended;	/* ibv_wr_* and ibv_start_poll, not ibv_post_send and ibv_poll_cq */
} variant;

void run_variants(void (*body)(void));

/* A case whose body runs once in every variant. */
#define VARIANT_CASE(name, ...)               \
	static void body_##name(void);        \
	CASE(name, __VA_ARGS__)               \
	{                                     \
		run_variants(body_##name);    \
	}                                     \
	static void body_##name(void)

#define RIG_CQ_DEPTH 128
#define RIG_MR_BYTES (128 * 1024)

/* Zeros give an SRD QP of depth 64 on the first device, which retries for ever. */
struct rig_options {
	int device; /* its place in the list of devices */
	uint32_t depth, cq_depth, inline_size;
	size_t mr_bytes;
	bool datagram;	    /* a UD QP */
	bool with_channel;  /* a completion channel for the CQ */
	bool limit_retries; /* give up after `retries` RNR retries */
	uint8_t retries;
	uint32_t efa_flags; /* EFADV_QP_FLAGS_* */
	uint32_t counted;   /* attach a completion counter for these operations */
};

struct rig {
	struct ibv_context *context;
	struct ibv_pd *base_pd;
	struct ibv_td *td;
	struct ibv_pd *pd; /* base_pd, or the parent domain that joins it to td */
	struct ibv_ah *ah;
	struct ibv_mr *mr;
	uint8_t *memory;
	struct ibv_comp_channel *channel;
	struct ibv_comp_cntr *counter;
	struct ibv_cq_ex *cqx;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct ibv_qp_cap cap;
	uint32_t peer; /* the QP number that sends go to */
	/* In passive cases only. */
	struct puppet_cq nic_cq;
	struct puppet_qp nic;
};

/* Makes a rig whose QP is in RTS and sends to itself. RIG(.depth = 8) is the short form. */
struct rig rig_make(struct rig_options options);
#define RIG(...) rig_make((struct rig_options){ __VA_ARGS__ })
/* Makes a default rig without its QP, for a case that creates its own. */
struct rig rig_open(void);
/* Makes a default rig whose QP has this depth. */
struct rig rig_start(uint32_t depth);
/* Makes two such rigs, each the other's peer. */
void rig_pair(struct rig *a, struct rig *b, uint32_t depth);
/* Destroys everything, and checks that this succeeds. */
void rig_close(struct rig *rig);

/* Describes a CQ that suits the rig's variant. */
struct ibv_cq_init_attr_ex rig_cq_attr(const struct rig *rig, int depth);
/* Destroys the rig's CQ, which no QP may be using, and uses this one. */
void rig_replace_cq(struct rig *rig, struct ibv_cq_ex *cqx);

/* Describes a QP on the rig's CQ, with every operation that the device has. */
struct ibv_qp_init_attr_ex rig_qp_attr(const struct rig *rig, uint32_t depth);
/* Creates the rig's QP, in RESET. `efa_attr` may be NULL. */
void rig_create_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr,
		   struct efadv_qp_init_attr *efa_attr);
/* Creates the rig's QP and moves it to RTS. */
void rig_add_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr,
		struct efadv_qp_init_attr *efa_attr);
void rig_destroy_qp(struct rig *rig);
/* Moves the QP to RESET and back to RTS. */
void rig_reset_qp(struct rig *rig);

/* These go between ibv_wr_start and ibv_wr_complete. The first sets the next id and flags. */
struct ibv_qp_ex *rig_wr(struct rig *rig, uint64_t wr_id);
void rig_wr_address(struct rig *rig);
void rig_wr_sge(struct rig *rig, size_t offset, uint32_t length);
/* Builds a whole send of 8 bytes. */
void rig_wr_send(struct rig *rig, uint64_t wr_id);

/* Describes a signalled send to the peer, for ibv_post_send. */
struct ibv_send_wr rig_send_wr(struct rig *rig, uint64_t wr_id, struct ibv_sge *sges, int count);
/* These return the error. Sends use the variant's interface, and carry 8 bytes. */
int rig_post(struct rig *rig, struct ibv_send_wr *wr);
int rig_send(struct rig *rig, uint64_t wr_id);
int rig_send_batch(struct rig *rig, uint64_t first_wr_id, unsigned int count);
int rig_recv(struct rig *rig, uint64_t wr_id);

/* Polls once through the variant's interface. Returns 0 or a positive errno. */
int rig_poll(struct rig *rig, struct ibv_wc *wc);
/* Reads the current entry, between ibv_start_poll and ibv_end_poll. */
struct ibv_wc read_wc(struct ibv_cq_ex *cqx);
int start_poll(struct ibv_cq_ex *cqx);
/* Waits for the next completion. */
struct ibv_wc rig_wait(struct rig *rig);
/* Waits for the next completion, which must be the success of `wr_id`. */
struct ibv_wc rig_expect(struct rig *rig, uint64_t wr_id);
/* Checks that one poll gives this errno: ENOENT if the CQ is empty, EINVAL for a stale entry. */
#define CHECK_POLL(rig, error) CHECK_EQ(rig_poll(rig, &(struct ibv_wc){ 0 }), error)

/* Takes the next request that the doorbell announced, and returns its successful completion. */
struct puppet_cqe nic_take_send(struct rig *rig);
struct puppet_cqe nic_take_recv(struct rig *rig);
/* Writes a completion to the last sub-CQ. */
void nic_write(struct rig *rig, struct puppet_cqe cqe);
/* Posts a request and completes it, leaving the entry in the CQ. */
void rig_completed_send(struct rig *rig, uint64_t wr_id);
void rig_completed_recv(struct rig *rig, uint64_t wr_id);
/*
 * Checks that each queue takes exactly its depth less `in_flight` requests, and that they come back
 * with their own ids.
 */
void rig_check_send_room(struct rig *rig, uint32_t in_flight);
void rig_check_recv_room(struct rig *rig, uint32_t in_flight);

/* Returns the device's number for an address handle. */
uint16_t ah_number(struct ibv_ah *ah);
/* Returns the device's EFADV_DEVICE_ATTR_CAPS_* bits. */
uint32_t efa_caps(struct ibv_context *context);
/* Joins a PD to a thread domain. NULL and errno on failure. */
struct ibv_pd *try_parent_domain(struct ibv_pd *pd, struct ibv_td *td);

/* Memory that the kernel in use accepts as a dmabuf, zeroed and mapped. */
struct dmabuf {
	int fd;
	uint8_t *memory;
};

struct dmabuf make_dmabuf(size_t length);
/* Creates a CQ in a dmabuf. NULL and errno on failure. */
struct ibv_cq_ex *try_dmabuf_cq(struct ibv_context *context, int depth, int fd, uint64_t offset,
				uint64_t length, uint8_t *cpu_view);

#endif
