/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Ways to see what a provider does in the middle of a call. */
#ifndef SPY_H
#define SPY_H

#include <pthread.h>

#include <rdma/ib_user_ioctl_cmds.h>

#include "rig.h"
#include "tap.h"

/* Calls `hook` once, when this thread's next kernel command has finished. */
void after_next_command(void (*hook)(void *), void *argument);
/* Returns the bytes of one attribute of the command. Only a hook may call it, and may alter a reply. */
uint8_t *command_bytes(uint16_t attr_id);

/* Collects each value that the send doorbell is given, and checks that stores to the ring came before it. */
void watch_send_doorbell(const struct puppet_wq *sq);
/* Stops collecting. Returns the number of values, and points `values` at them. */
unsigned int doorbells_seen(const uint32_t **values);

/* A function running on another thread. */
struct task {
	pthread_t thread;
	void (*run)(void *);
	void *argument;
	_Atomic pid_t id;
	_Atomic bool done;
};

void task_start(struct task *task, void (*run)(void *), void *argument);
/* Lets the task run until it ends, spins or sleeps. Returns whether it ended. */
bool task_settle(struct task *task);
void task_finish(struct task *task);

#endif
