/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Checks and helpers for C programs that test a provider. A failed check ends the program. */
#ifndef HARNESS_H
#define HARNESS_H

#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

/* In a function that replaces one of a library's, this gives the replaced one. */
#define NEXT(function)                                                 \
	({                                                             \
		static __typeof__(function) *next_;                    \
		next_ ? next_ : (next_ = dlsym(RTLD_NEXT, #function)); \
	})

/* The exit status of a failed check. */
#define EXIT_CHECK_FAILED 3

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
void check_at(const char *file, int line, const char *text, bool holds);
void check_eq_at(const char *file, int line, const char *text, int64_t got, int64_t expected);
void check_null_at(const char *file, int line, const char *text, const void *got, int error);
void *must_at(const char *file, int line, const char *text, void *got);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) check_at(__FILE__, __LINE__, #condition, (condition))
#define CHECK_EQ(got, expected) \
	check_eq_at(__FILE__, __LINE__, #got, (int64_t)(got), (int64_t)(expected))
#define CHECK_OK(call) check_eq_at(__FILE__, __LINE__, #call, (call), 0)
/* Checks that the call returns NULL and sets errno to `error`. */
#define CHECK_NULL(call, error) (errno = 0, check_null_at(__FILE__, __LINE__, #call, (call), (error)))
/* Gives the call's result, which must not be NULL. */
#define MUST(call) ((__typeof__(call))must_at(__FILE__, __LINE__, #call, (call)))

/* Whether the program is meant to run on the C provider. */
bool on_stock(void);
/* Checks that the file in EFA_TEST_PROVIDER is mapped, and that no other EFA provider is. */
void check_provider(void);
/* Opens a device by its place in the list, and checks the provider. */
struct ibv_context *open_device_at(int index);
/* Opens the first device, and checks the provider. */
struct ibv_context *open_device(void);

#define TEST_QKEY 0x11223344
#define ACCESS_ALL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define OPS_SEND (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define OPS_WRITE (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)
#define OPS_ALL (OPS_SEND | OPS_WRITE | IBV_QP_EX_WITH_RDMA_READ)

/* Registers zeroed, page-aligned memory, found at mr->addr. */
struct ibv_mr *make_mr(struct ibv_pd *pd, size_t length, unsigned int access);
/* Deregisters and frees what make_mr() returned. */
void free_mr(struct ibv_mr *mr);
/* Describes `length` bytes of the region, from `offset` on. */
struct ibv_sge sge_at(const struct ibv_mr *mr, size_t offset, uint32_t length);
/* Creates an extended CQ with the standard completion fields. */
struct ibv_cq_ex *make_cq(struct ibv_context *context, int depth);
/* Creates an address handle for the PD's own device. */
struct ibv_ah *make_ah(struct ibv_pd *pd);

/* Describes an extended SRD QP with `depth` requests each way, 2 SGEs and 32 bytes inline. */
struct ibv_qp_init_attr_ex qp_attr(struct ibv_pd *pd, struct ibv_cq *cq, uint32_t depth,
				   uint64_t send_ops);
/* Creates a QP in RESET: SRD if the type is IBV_QPT_DRIVER. NULL and errno on failure. */
struct ibv_qp *try_qp(struct ibv_qp_init_attr_ex *attr);
/* Creates a QP and brings it to RTS. */
struct ibv_qp *make_qp(struct ibv_qp_init_attr_ex *attr);
/* Makes one state transition, with its required attributes and TEST_QKEY. Returns the error. */
int move_qp(struct ibv_qp *qp, enum ibv_qp_state state);
/* Moves a QP from RESET to RTS. */
void ready_qp(struct ibv_qp *qp);

/* Posts a receive with one SGE. Returns the error. */
int post_recv(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge);
/* Posts a signalled send with one SGE through ibv_post_send. Returns the error. */
int post_send(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge, struct ibv_ah *ah,
	      uint32_t qp_num);
/* Waits for the next completion, through ibv_poll_cq. */
struct ibv_wc wait_wc(struct ibv_cq *cq);

/* Repeats, with short sleeps, until the condition holds. Fails after a generous time. */
#define WAIT_UNTIL(condition)                                \
	for (double since_ = seconds_now(); !(condition);) \
		pause_at(__FILE__, __LINE__, #condition, since_)
double seconds_now(void);
void pause_at(const char *file, int line, const char *text, double since);

/* Sets the access to the pages that hold a range, such as a ring or a doorbell. */
void protect(const void *start, size_t length, int access);

/* The pattern is made of bytes that depend on their position and on `seed`. */
void fill_pattern(void *buffer, size_t length, unsigned int seed);
bool has_pattern(const void *buffer, size_t length, unsigned int seed);
bool all_bytes_are(const void *buffer, size_t length, uint8_t value);

#endif
