/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "own_stack.h"

#include <alloca.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "harness.h"
#include "tap.h"

enum { PART_BYTES = 1 << 18, PAINT = 0x5a };

static struct {
	uint8_t kernel[PART_BYTES], guard[PART_BYTES], user[PART_BYTES];
} stacks __attribute__((aligned(1 << 16)));

static size_t distance_to_kernel_stack(uintptr_t frame)
{
	return frame - (uintptr_t)stacks.user < PART_BYTES ? frame - (uintptr_t)stacks.guard : 0;
}

/*
 * Takes the rest of the calling function across the guard. With alloca(), unlike swapcontext(),
 * efa-sim can still walk the stack to see which provider is calling.
 */
#define ENTER_KERNEL() \
	__asm__ volatile("" : : "r"(alloca(distance_to_kernel_stack((uintptr_t)__builtin_frame_address(0)))) : "memory")

int open(const char *path, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;

	va_end(rest);
	ENTER_KERNEL();
	return NEXT(open)(path, flags, mode);
}

int close(int fd)
{
	ENTER_KERNEL();
	return NEXT(close)(fd);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	ENTER_KERNEL();
	return NEXT(mmap)(address, length, protection, flags, fd, offset);
}

static int on_command(command_t *command)
{
	ENTER_KERNEL();
	return tap_forward(command);
}

size_t run_on_stack(void (*function)(void), size_t size)
{
	static ucontext_t caller, callee;

	CHECK(size <= PART_BYTES);
	tap.command = on_command;
	CHECK_OK(mprotect(stacks.guard, PART_BYTES, PROT_NONE));
	CHECK_OK(getcontext(&callee));
	callee.uc_stack = (stack_t){ .ss_sp = memset(stacks.user, PAINT, size), .ss_size = size };
	callee.uc_link = &caller;
	makecontext(&callee, function, 0);
	CHECK_OK(swapcontext(&caller, &callee));

	const uint8_t *lowest = stacks.user;

	while (*lowest == PAINT)
		lowest++;
	return stacks.user + size - lowest;
}
