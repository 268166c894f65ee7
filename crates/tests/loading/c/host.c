/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Loads libraries as an interpreter does. Each argument is a step:
 *
 *   global=LIBRARY, local=LIBRARY   dlopen it in that scope
 *   cancelled=LIBRARY               dlopen it from a thread that has been cancelled
 *   small=LIBRARY                   dlopen it, and list the devices, from a thread with the least stack
 *   query=LIBRARY                   call its efadv_query_device on the device of the last `list`
 *   list=LIBRARY                    open a device through that libibverbs, and name its provider
 *   exercise=LIBRARY                dlopen that build of client.c locally, and run it
 */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/efadv.h>

static void *must(void *result, const char *what)
{
	if (!result) {
		const char *why = dlerror();

		fprintf(stderr, "%s: %s\n", what, why ? why : "failed");
		exit(1);
	}
	return result;
}

static void *load(const char *library, int scope)
{
	return must(dlopen(library, RTLD_NOW | scope), library);
}

#define FUNCTION(library, name) ((__typeof__(name) *)must(dlsym(library, #name), #name))

static struct ibv_context *context;

static void list(void *libibverbs)
{
	struct ibv_device **devices = must(FUNCTION(libibverbs, ibv_get_device_list)(NULL), "the list");
	Dl_info provider;

	if (!devices[0]) {
		puts("no device");
		return;
	}
	context = must(FUNCTION(libibverbs, ibv_open_device)(devices[0]), "the device");
	must(FUNCTION(libibverbs, ibv_alloc_pd)(context), "a PD");
	dladdr(context->ops.req_notify_cq, &provider);
	printf("listed by %s\n", realpath(provider.dli_fname, NULL));
}

static void *load_when_cancelled(void *library)
{
	pthread_cancel(pthread_self());
	/* It returns only if no constructor has acted on the request. */
	return load(library, RTLD_LOCAL);
}

static void *load_and_list(void *library)
{
	return FUNCTION(load(library, RTLD_LOCAL), ibv_get_device_list)(NULL);
}

static void query(void *libefa)
{
	struct efadv_device_attr attr;

	printf("queried: %s\n", strerror(FUNCTION(libefa, efadv_query_device)(context, &attr, sizeof(attr))));
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (int i = 1; i < argc; i++) {
		char *library = argv[i], *step = strsep(&library, "=");
		pthread_t thread;
		void *result;

		if (!strcmp(step, "cancelled")) {
			pthread_create(&thread, NULL, load_when_cancelled, library);
			pthread_join(thread, &result);
			must(result == PTHREAD_CANCELED ? NULL : result, "the cancelled thread's dlopen");
			continue;
		}
		if (!strcmp(step, "small")) {
			pthread_attr_t attr;

			pthread_attr_init(&attr);
			if (pthread_attr_setstacksize(&attr, PTHREAD_STACK_MIN) ||
			    pthread_create(&thread, &attr, load_and_list, library))
				must(NULL, "a thread with the least stack");
			pthread_join(thread, NULL);
			continue;
		}
		void *handle = load(library, strcmp(step, "global") ? RTLD_LOCAL : RTLD_GLOBAL);

		if (!strcmp(step, "list"))
			list(handle);
		else if (!strcmp(step, "query"))
			query(handle);
		else if (!strcmp(step, "exercise"))
			((void (*)(void))must(dlsym(handle, "exercise"), "exercise"))();
	}
	return 0;
}
