/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Starts a context as the provider of another vendor's device does. No such device is needed for that. */
#include <stdio.h>

#include <infiniband/verbs.h>

struct verbs_context *_verbs_init_and_alloc_context(struct ibv_device *device, int fd, size_t size, void *offset,
						    uint32_t driver_id);
void exercise(void);

void exercise(void)
{
	static const char operations[72];
	static struct {
		struct ibv_device device;
		const void *operations;
		long rest[8];
	} device = { .operations = operations };
	struct verbs_context *context =
		_verbs_init_and_alloc_context(&device.device, -1, sizeof(*context), NULL, RDMA_DRIVER_MLX5);

	puts(context->context.device == &device.device ? "started" : "not started");
}
