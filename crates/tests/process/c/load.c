/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * `load LIBRARY local|global` gets a provider as a plugin host would, opens a device, lets go of it
 * all, and notes what that has left in the process. It has no harness, which would link both
 * libraries. With the library `-`, it loads none and uses those that it was linked with, if any.
 */
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/efadv.h>

#include "note.h"

static void *must(void *result, const char *what)
{
	if (!result) {
		fprintf(stderr, "%s failed: %s\n", what, dlerror() ?: strerror(errno));
		exit(1);
	}
	return result;
}

#define FUNCTION(name) ((__typeof__(name) *)must(dlsym(libibverbs, #name), #name))

static int note_library(struct dl_phdr_info *library, size_t size, void *unused)
{
	const char *name = basename(library->dlpi_name);
	char what[128];

	(void)size, (void)unused;
	snprintf(what, sizeof(what), "%.*s", (int)strcspn(name, ".-"), name);
	note_taken(what, 1);
	for (int i = 0; i < library->dlpi_phnum; i++)
		if (library->dlpi_phdr[i].p_type == PT_TLS)
			note_taken("thread-local storage", 1);
	return 0;
}

static long count_of(const char *pattern)
{
	glob_t found;
	long count = glob(pattern, GLOB_NOSORT, NULL, &found) ? 0 : found.gl_pathc;

	globfree(&found);
	return count;
}

static long anonymous_bytes(void)
{
	FILE *file = must(fopen("/proc/self/smaps_rollup", "r"), "smaps_rollup");
	char line[256];
	long kib = 0;

	while (fgets(line, sizeof(line), file) && sscanf(line, "Anonymous: %ld", &kib) != 1)
		;
	fclose(file);
	return kib * 1024;
}

static void note_state(void)
{
	struct sigaction action;

	note_taken("dlerror", dlerror() != NULL);
	note_taken("memory", anonymous_bytes());
	dl_iterate_phdr(note_library, NULL);
	note_taken("thread", count_of("/proc/self/task/*"));
	note_taken("descriptor", count_of("/proc/self/fd/*"));
	for (char **variable = environ; *variable; variable++)
		note_taken("variable", 1);
	for (int number = 1; number < NSIG; number++)
		if (!sigaction(number, NULL, &action) && action.sa_handler != SIG_DFL)
			note_taken("signal handler", 1);
}

/* A call that goes to the dynamic loader waits for its lock, and discards the message of the program's last failure. */
static void query_with_an_error_pending(__typeof__(efadv_query_device) *query, struct ibv_context *context)
{
	struct efadv_device_attr attr;

	if (!query || dlsym(RTLD_DEFAULT, "no such symbol"))
		return;
	errno = 0;
	if (query(context, &attr, sizeof(attr)))
		must(NULL, "efadv_query_device");
	note_taken("errno", errno != 0);
	note_taken("loader lock", dlerror() == NULL);
}

/* Prints the file that serves the device. */
static void use_a_device(void *libibverbs, void *efadv_query)
{
	struct ibv_device **devices = must(FUNCTION(ibv_get_device_list)(NULL), "listing");
	struct ibv_context *context = must(FUNCTION(ibv_open_device)(must(*devices, "finding a device")), "opening");
	Dl_info provider;

	if (dladdr(context->ops.poll_cq, &provider))
		puts(provider.dli_fname);
	query_with_an_error_pending(efadv_query, context);
	FUNCTION(ibv_close_device)(context);
	FUNCTION(ibv_free_device_list)(devices);
}

int main(int argc, char **argv)
{
	note_taken("errno", errno != 0);
	if (argc != 3)
		return 2;
	int scope = strcmp(argv[2], "global") ? RTLD_LOCAL : RTLD_GLOBAL;

	/* A thread that ended in dlopen() would leave the loader locked. libnl's constructor would end it. */
	must(dlopen("libnl-route-3.so.200", RTLD_NOW), "loading libnl");
	pthread_cancel(pthread_self());
	void *library = must(dlopen(strcmp(argv[1], "-") ? argv[1] : NULL, RTLD_NOW | scope), "dlopen");

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);

	note_taken("missing symbols", !dlsym(library, "ibv_open_device"));
	void *libibverbs = must(dlopen("libibverbs.so.1", RTLD_NOW), "loading libibverbs");

	use_a_device(libibverbs, dlsym(library, "efadv_query_device"));
	note_state();
	note_step("");
	dlclose(libibverbs);
	dlclose(library);
	bool stays = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);

	note_step("unloading");
	note_taken("libibverbs", stays);
	note_step("");
	return 0;
}
