/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Ways to see what a provider does in the middle of a call. */
#ifndef SPY_H
#define SPY_H

#include <pthread.h>

#include <rdma/ib_user_ioctl_cmds.h>

#include "rig.h"

/* How many kernel commands this thread has made. */
unsigned long commands_made(void);
/* Calls `hook` once, when this thread's next kernel command has finished. */
void after_next_command(void (*hook)(void *), void *argument);
/* Returns the bytes of one attribute of the command. Only a hook may call it, and may alter a reply. */
uint8_t *command_bytes(uint16_t attr_id);

/* Sets the access to the pages that hold a ring or a doorbell. */
void protect(const void *start, size_t length, int access);

/* Collects each value that the send doorbell is given between stores to the send ring. */
void watch_doorbell(const struct puppet_wq *sq);
/* Stops collecting. Returns the number of values, and points `values` at them. */
unsigned int doorbells_seen(const uint32_t **values);

/* A function running on another thread. */
struct task {
	pthread_t thread;
	void (*run)(void *);
	void *argument;
	_Atomic bool done;
};

void task_start(struct task *task, void (*run)(void *), void *argument);
/* Lets the task run until it ends or is evidently held up. Returns whether it ended. */
bool task_settle(struct task *task);
void task_finish(struct task *task);

#endif
