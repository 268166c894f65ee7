/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A libibverbs.so.1 that stands for a future release: rdma-core 65 with one change, named by
 * ALTERATION. It has no devices, and prints a line when a provider registers. The test that builds
 * it adds every other symbol of the real library as a stub that aborts.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

enum { SLOTS = 93, POST_SEND_SLOT = 64 };

static bool altered(const char *name)
{
	return !strcmp(getenv("ALTERATION"), name);
}

static void *real(const char *name)
{
	void *library = dlopen(getenv("REAL_LIBIBVERBS"), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
	void *function = library ? dlsym(library, name) : NULL;

	if (!function)
		abort();
	return function;
}

#define REAL(function) ((__typeof__(function) *)real(#function))

/* Where release 65's members start, after a new one at the front. */
static struct verbs_context *old_part(void *context)
{
	return (void *)((char *)context + (altered("larger_context") ? sizeof(void *) : 0));
}

void *_verbs_init_and_alloc_context(struct ibv_device *device, int fd, size_t size, void *offset,
				    uint32_t driver_id)
{
	return REAL(_verbs_init_and_alloc_context)(device, fd, size, old_part(offset), driver_id);
}

void verbs_uninit_context(struct verbs_context *context)
{
	REAL(verbs_uninit_context)(old_part(context));
}

int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	return REAL(ibv_query_qp_data_in_order)(qp, op, flags);
}

void verbs_set_ops(struct verbs_context *context, void *const *slots)
{
	/* Where a new slot is inserted, so that each later one moves up. */
	int inserted = altered("slot_before_post_send") ? POST_SEND_SLOT :
		       altered("slot_after_post_send")	? POST_SEND_SLOT + 2 :
		       altered("first_slot")		? 0 :
							  SLOTS;
	void *as_in_65[SLOTS];

	for (int i = 0; i < SLOTS; i++)
		as_in_65[i] = slots[i + (i >= inserted)];
	REAL(verbs_set_ops)(old_part(context), as_in_65);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	size_t growth = altered("larger_qp") ? sizeof(void *) : 0;

	return REAL(ibv_qp_to_qp_ex)((void *)((char *)qp + growth)) ? (struct ibv_qp_ex *)qp : NULL;
}

void REGISTER_DRIVER(const void *ops)
{
	printf("registered %s\n", *(const char *const *)ops);
}

struct ibv_device **(ibv_get_device_list)(int *count)
{
	static struct ibv_device *none;

	if (count)
		*count = 0;
	return &none;
}
