// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "spy.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>

#include <rdma/rdma_user_ioctl_cmds.h>

static __thread unsigned long command_count;
static __thread void (*command_hook)(void *);
static __thread void *command_hook_argument;
static __thread const struct ib_uverbs_ioctl_hdr *command;

/* The dynamic linker finds this before efa-sim's ioctl, so it sees each command of libibverbs. */
int ioctl(int fd, unsigned long request, ...)
{
	int (*next)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
	void (*hook)(void *) = command_hook;
	va_list arguments;

	va_start(arguments, request);
	command = va_arg(arguments, void *);
	va_end(arguments);
	int result = next(fd, request, command);
	int error = errno;

	command_count++;
	command_hook = NULL;
	if (hook)
		hook(command_hook_argument);
	errno = error;
	return result;
}

unsigned long commands_made(void)
{
	return command_count;
}

uint8_t *command_bytes(uint16_t attr_id)
{
	for (int i = 0; i < command->num_attrs; i++)
		if (command->attrs[i].attr_id == attr_id)
			return (uint8_t *)command->attrs[i].data;
	FAIL("the command has no attribute %#x", attr_id);
}

void after_next_command(void (*hook)(void *), void *argument)
{
	command_hook = hook;
	command_hook_argument = argument;
}

void protect(const void *start, size_t length, int access)
{
	size_t in_page = (uintptr_t)start % sysconf(_SC_PAGESIZE);

	CHECK_OK(mprotect((char *)start - in_page, in_page + length, access));
}

/* One of the ring and the doorbell is always inaccessible, so each switch between them faults. */
static struct {
	const struct puppet_wq *sq;
	bool doorbell_open;
	unsigned int count;
	uint32_t values[256];
} watch;

static void set_access(int ring, int doorbell)
{
	protect(watch.sq->ring, (size_t)watch.sq->depth * watch.sq->entry_size, ring);
	protect(watch.sq->doorbell, sizeof(uint32_t), doorbell);
}

static void note_doorbell(void)
{
	CHECK(watch.count < ARRAY_SIZE(watch.values));
	if (watch.doorbell_open)
		watch.values[watch.count++] = puppet_doorbell(watch.sq->doorbell);
}

static void swap_access(int signal_number)
{
	(void)signal_number;
	note_doorbell();
	watch.doorbell_open = !watch.doorbell_open;
	if (watch.doorbell_open)
		set_access(PROT_NONE, PROT_READ | PROT_WRITE);
	else
		set_access(PROT_READ | PROT_WRITE, PROT_NONE);
}

void watch_doorbell(const struct puppet_wq *sq)
{
	watch.sq = sq;
	watch.doorbell_open = false;
	watch.count = 0;
	signal(SIGSEGV, swap_access);
	set_access(PROT_READ | PROT_WRITE, PROT_NONE);
}

unsigned int doorbells_seen(const uint32_t **values)
{
	signal(SIGSEGV, SIG_DFL);
	note_doorbell();
	set_access(PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE);
	*values = watch.values;
	return watch.count;
}

static void *run_task(void *argument)
{
	struct task *task = argument;

	task->run(task->argument);
	task->done = true;
	return NULL;
}

void task_start(struct task *task, void (*run)(void *), void *argument)
{
	*task = (struct task){ .run = run, .argument = argument };
	CHECK_OK(pthread_create(&task->thread, NULL, run_task, task));
}

static bool has_spun(const struct task *task)
{
	struct timespec used;
	clockid_t clock;

	return !pthread_getcpuclockid(task->thread, &clock) && !clock_gettime(clock, &used) &&
	       (used.tv_sec || used.tv_nsec > 30000000);
}

bool task_settle(struct task *task)
{
	/*
	 * The C provider always waits by spinning. Ours need not, and giving up on it too early can
	 * hide a fault from one run but never report a false one.
	 */
	double give_up = seconds_now() + 0.03;

	WAIT_UNTIL(task->done || (on_stock() ? has_spun(task) : seconds_now() > give_up));
	return task->done;
}

void task_finish(struct task *task)
{
	WAIT_UNTIL(task->done);
	CHECK_OK(pthread_join(task->thread, NULL));
}
