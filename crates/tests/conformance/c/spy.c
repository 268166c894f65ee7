// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "spy.h"

#include <sys/mman.h>
#include <time.h>

#include "doorbell.h"

static __thread void (*command_hook)(void *);
static __thread void *command_hook_argument;
static __thread command_t *last_command;

static int forward_then_call_hook(command_t *command)
{
	void (*hook)(void *) = command_hook;
	int error = tap_forward(command);

	last_command = command;
	command_hook = NULL;
	if (hook)
		hook(command_hook_argument);
	return error;
}

void after_next_command(void (*hook)(void *), void *argument)
{
	tap.command = forward_then_call_hook;
	command_hook = hook;
	command_hook_argument = argument;
}

uint8_t *command_bytes(uint16_t attr_id)
{
	return output_of(MUST(find_attribute(last_command, attr_id)));
}

static struct {
	struct doorbell doorbell;
	const struct puppet_wq *sq;
	uint8_t ring_before[8192];
	unsigned int count;
	uint32_t values[256];
} watch;

/* Returns whether the send ring has changed since the last call. */
static bool ring_changed(void)
{
	size_t bytes = (size_t)watch.sq->depth * watch.sq->entry_size;

	CHECK(bytes <= sizeof(watch.ring_before));
	bool changed = memcmp(watch.ring_before, watch.sq->ring, bytes);

	memcpy(watch.ring_before, watch.sq->ring, bytes);
	return changed;
}

static void note_doorbell(struct doorbell *doorbell, uint32_t value)
{
	CHECK(ring_changed() && watch.count < ARRAY_SIZE(watch.values));
	watch.values[watch.count++] = doorbell->value = value;
}

void watch_send_doorbell(const struct puppet_wq *sq)
{
	watch.sq = sq;
	watch.count = 0;
	ring_changed();
	watch_doorbell(&watch.doorbell, sq->doorbell, note_doorbell);
}

unsigned int doorbells_seen(const uint32_t **values)
{
	forget_doorbell(&watch.doorbell);
	protect(watch.sq->doorbell, sizeof(uint32_t), PROT_READ | PROT_WRITE);
	*watch.sq->doorbell = watch.doorbell.value;
	*values = watch.values;
	return watch.count;
}

static void *run_task(void *argument)
{
	struct task *task = argument;

	task->id = gettid();
	task->run(task->argument);
	task->done = true;
	return NULL;
}

void task_start(struct task *task, void (*run)(void *), void *argument)
{
	*task = (struct task){ .run = run, .argument = argument };
	CHECK_OK(pthread_create(&task->thread, NULL, run_task, task));
}

/* No call that a task makes needs 30 ms of processor time, unless it spins on a lock. */
static bool has_spun(const struct task *task)
{
	struct timespec used;
	clockid_t clock;

	return !pthread_getcpuclockid(task->thread, &clock) && !clock_gettime(clock, &used) &&
	       (used.tv_sec || used.tv_nsec > 30000000);
}

/* A thread that only waits for a CPU is in the state R, however busy the machine is. */
static bool is_asleep(const struct task *task)
{
	char path[64], state = 0;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", task->id);
	FILE *file = fopen(path, "r");
	bool asleep = file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state == 'S';

	if (file)
		fclose(file);
	return asleep;
}

bool task_settle(struct task *task)
{
	/* The C provider always waits by spinning. Ours may sleep on a mutex instead. */
	WAIT_UNTIL(task->done || (task->id && (has_spun(task) || (!on_stock() && is_asleep(task)))));
	return task->done;
}

void task_finish(struct task *task)
{
	WAIT_UNTIL(task->done);
	CHECK_OK(pthread_join(task->thread, NULL));
}
