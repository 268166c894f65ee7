// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "tap.h"

#include <stdarg.h>
#include <sys/ioctl.h>

#include "harness.h"

struct tap tap = { .device_fd = -1 };
__thread unsigned long commands_made;
static __thread int command_fd;

attribute_t *find_attribute(command_t *command, uint16_t id)
{
	for (int i = 0; i < command->num_attrs; i++)
		if (command->attrs[i].attr_id == id)
			return &command->attrs[i];
	return NULL;
}

void *output_of(const attribute_t *attribute)
{
	return (void *)(uintptr_t)attribute->data;
}

void *input_of(attribute_t *attribute)
{
	return attribute->len <= sizeof(attribute->data) ? &attribute->data : output_of(attribute);
}

enum command_id identify(command_t *command)
{
	const int write_number = 2;

	if (command->object_id || command->method_id)
		return METHOD(command->object_id, command->method_id);
	uint32_t number = MUST(find_attribute(command, write_number))->data;

	/* The top bit marks an extended command. */
	return WRITE((number & 0x7f) | (number >> 31) << 7);
}

int tap_forward(command_t *command)
{
	if (NEXT(ioctl)(command_fd, RDMA_VERBS_IOCTL, command))
		return errno;
	return 0;
}

static int objects_made_by(enum command_id id)
{
	switch (id) {
	case ALLOC_PD:
	case CREATE_AH:
	case CREATE_COUNTER:
	case CREATE_CQ:
	case CREATE_QP:
	case REG_DMABUF_MR:
	case REG_MR:
		return 1;
	case DEALLOC_PD:
	case DEREG_MR:
	case DESTROY_AH:
	case DESTROY_COUNTER:
	case DESTROY_CQ:
	case DESTROY_QP:
		return -1;
	default:
		return 0;
	}
}

/* The dynamic linker finds this before efa-sim's ioctl(). */
int ioctl(int fd, unsigned long request, ...)
{
	int earlier_errno = errno;
	va_list arguments;

	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);

	va_end(arguments);
	if (request != RDMA_VERBS_IOCTL)
		return NEXT(ioctl)(fd, request, argument);
	tap.device_fd = command_fd = fd;
	commands_made++;
	int error = tap.command ? tap.command(argument) : tap_forward(argument);

	if (!error)
		tap.kernel_objects += objects_made_by(identify(argument));
	errno = error ? error : earlier_errno;
	return error ? -1 : 0;
}
