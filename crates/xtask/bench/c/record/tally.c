/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "tally.h"

#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

struct count {
	struct count *next;
	const char *topic;
	char shape[SHAPE_BYTES];
	unsigned long times;
};

struct original {
	struct original *next;
	const void *object;
	max_align_t copy[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct count *counts;
/* The process that made the calls. A child inherits the counts, and must not report them again. */
static pid_t counted_pid;
/* The newest comes first, so an object hides any destroyed one that had its address. */
static struct original *_Atomic originals;

void tally(const char *topic, const char *format, ...)
{
	struct count wanted = { .topic = topic }, *count;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(wanted.shape, SHAPE_BYTES, format, arguments);
	va_end(arguments);

	pthread_mutex_lock(&lock);
	for (count = counts; count; count = count->next)
		if (!strcmp(count->topic, topic) && !strcmp(count->shape, wanted.shape))
			break;
	if (!count) {
		count = malloc(sizeof(*count));
		assert(count);
		wanted.next = counts;
		*count = wanted;
		counts = count;
		counted_pid = getpid();
	}
	count->times++;
	pthread_mutex_unlock(&lock);
}

__attribute__((destructor)) static void write_counts(void)
{
	char *path;

	if (counted_pid != getpid() || asprintf(&path, "%s/%d", getenv("EFA_RECORD_DIR"), getpid()) < 0)
		return;
	FILE *file = fopen(path, "w");

	assert(file);
	pthread_mutex_lock(&lock);
	for (const struct count *count = counts; count; count = count->next)
		fprintf(file, "%lu\t%s\t%s\n", count->times, count->topic, count->shape);
	pthread_mutex_unlock(&lock);
	fclose(file);
	free(path);
}

/* A program that leaves this way runs no destructors. */
void _exit(int status)
{
	write_counts();
	for (;;)
		syscall(SYS_exit_group, status);
}

void append(char *shape, const char *format, ...)
{
	size_t used = strlen(shape);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(shape + used, SHAPE_BYTES - used, format, arguments);
	va_end(arguments);
}

const char *batch_size(unsigned size)
{
	return size == 1 ? "1" : "several";
}

void *find_real(const char *name, const void *caller)
{
	Dl_info info;
	void *library = dladdr(caller, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
	void *function = dlsym(library ? library : RTLD_NEXT, name);

	assert(function);
	return function;
}

void keep_original(const void *object, size_t size)
{
	struct original *original = malloc(sizeof(*original) + size);

	assert(original);
	original->object = object;
	memcpy(original->copy, object, size);
	pthread_mutex_lock(&lock);
	original->next = originals;
	originals = original;
	pthread_mutex_unlock(&lock);
}

void *find_original(const void *object)
{
	struct original *original = originals;

	while (original->object != object)
		original = original->next;
	return original->copy;
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct verbs_context *extended = verbs_get_ctx(context);

	tally("queue", "thread domain");
	return ORIGINAL(extended)->alloc_td(context, attr);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);

	if (context) {
		struct verbs_context *extended = verbs_get_ctx(context);

		keep_original(context, sizeof(*context));
		keep_original(extended, sizeof(*extended));
		extended->alloc_td = alloc_td;
		record_posts(context);
		record_polls(context);
	}
	return context;
}
