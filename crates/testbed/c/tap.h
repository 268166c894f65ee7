/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Replaces ioctl(), to watch, fail or falsify the commands that libibverbs sends to the kernel. */
#ifndef TAP_H
#define TAP_H

#include <stdint.h>

#include <rdma/rdma_user_ioctl_cmds.h>

typedef struct ib_uverbs_ioctl_hdr command_t;
typedef struct ib_uverbs_attr attribute_t;

/* A command is identified by its object and method, or by its number if it comes inside INVOKE_WRITE. */
#define METHOD(object, method) ((object) << 16 | (method))
#define WRITE(number) (1 << 30 | (number))
enum command_id {
	QUERY_PORT = METHOD(0, 2),
	GET_CONTEXT = METHOD(0, 3),
	QUERY_GID_TABLE = METHOD(0, 5),
	QUERY_GID = METHOD(0, 6),
	QUERY_PORT_SPEED = METHOD(0, 7),
	QUERY_COUNTER_CAPS = METHOD(0, 8),
	DEALLOC_PD = METHOD(1, 0),
	CREATE_CQ = METHOD(3, 0),
	DESTROY_CQ = METHOD(3, 1),
	CREATE_QP = METHOD(4, 0),
	DESTROY_QP = METHOD(4, 1),
	DESTROY_AH = METHOD(6, 0),
	DEREG_MR = METHOD(7, 1),
	REG_DMABUF_MR = METHOD(7, 4),
	QUERY_MR = METHOD(7, 0x1000),
	CREATE_COUNTER = METHOD(19, 0),
	DESTROY_COUNTER = METHOD(19, 1),
	QUERY_DEVICE = WRITE(1),
	ALLOC_PD = WRITE(3),
	CREATE_AH = WRITE(5),
	REG_MR = WRITE(9),
	CREATE_CHANNEL = WRITE(17),
	QUERY_QP = WRITE(25),
	MODIFY_QP = WRITE(26),
	QUERY_DEVICE_EX = WRITE(0x80 | 1),
};

enum { CORE_IN = 0, CORE_OUT = 1, DRIVER_IN = 0x1000, DRIVER_OUT = 0x1001 };

enum command_id identify(command_t *command);
/* Returns an attribute of the command, or NULL if it has no such attribute. */
attribute_t *find_attribute(command_t *command, uint16_t id);
/* Inputs of up to 8 bytes lie in the attribute itself. */
void *input_of(attribute_t *attribute);
void *output_of(const attribute_t *attribute);

struct tap {
	/* Runs in place of each command, and returns 0 or an errno. */
	int (*command)(command_t *command);
	/* How many kernel objects exist now. */
	_Atomic long kernel_objects;
	/* The descriptor of the latest command. */
	_Atomic int device_fd;
};

extern struct tap tap;
/* How many commands this thread has sent. */
extern __thread unsigned long commands_made;

/* Sends a command to the kernel, from inside `tap.command`. Returns 0 or an errno. */
int tap_forward(command_t *command);

#endif
