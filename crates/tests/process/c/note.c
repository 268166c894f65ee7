/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "note.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The write fails, and leaves only its line in the trace. */
static void note(const char *text)
{
	int error = errno;

	syscall(SYS_write, -1, text, strlen(text));
	errno = error;
}

void note_step(const char *name)
{
	note(name);
}

void note_taken(const char *what, long amount)
{
	char text[128];

	snprintf(text, sizeof(text), "%s=%ld", what, amount);
	note(text);
}

#define NEXT(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *library)
{
	note_taken("fork handler", 1);
	return NEXT(__register_atfork)(prepare, parent, child, library);
}

int __cxa_atexit(void (*handler)(void *), void *argument, void *library)
{
	note_taken("exit handler", 1);
	return NEXT(__cxa_atexit)(handler, argument, library);
}

int on_exit(void (*handler)(int, void *), void *argument)
{
	note_taken("exit handler", 1);
	return NEXT(on_exit)(handler, argument);
}

int __cxa_thread_atexit_impl(void (*handler)(void *), void *argument, void *library)
{
	note_taken("thread handler", 1);
	return NEXT(__cxa_thread_atexit_impl)(handler, argument, library);
}

int pthread_key_create(pthread_key_t *key, void (*handler)(void *))
{
	note_taken("thread handler", 1);
	return NEXT(pthread_key_create)(key, handler);
}
