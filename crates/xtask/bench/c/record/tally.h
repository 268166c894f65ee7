/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A library to preload into a real program, which counts the program's data-path calls by their
 * shape. When a process exits, it writes one line for each shape into a file of its own in the
 * folder $EFA_RECORD_DIR: the count, the topic and the shape, with tabs between them.
 */
#ifndef TALLY_H
#define TALLY_H

#include <stdbool.h>
#include <stddef.h>

#include <infiniband/efadv.h>

enum { SHAPE_BYTES = 200 };

/* Counts one occurrence of the shape that the format describes. */
void tally(const char *topic, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Appends to a description of SHAPE_BYTES that is built over several calls. */
void append(char *shape, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Says whether a batch has one item or several, since the exact size depends on the scheduler. */
const char *batch_size(unsigned size);

/*
 * The function called `name` in the libraries of whoever called this one. RTLD_NEXT would miss a
 * libibverbs that a Python wheel has loaded for itself.
 */
#define REAL(name) ((__typeof__(name) *)find_real(#name, __builtin_return_address(0)))
void *find_real(const char *name, const void *caller);

/* Keeps a copy of a provider's object, before its function pointers are replaced. */
void keep_original(const void *object, size_t size);
#define ORIGINAL(object) ((__typeof__(object))find_original(object))
void *find_original(const void *object);

/* These replace the functions of a context that post and that poll. */
void record_posts(struct ibv_context *context);
void record_polls(struct ibv_context *context);

#endif
