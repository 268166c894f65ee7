/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Loads libibverbs so that it binds straight to libc, and fails if that finds no device. */
#include <dlfcn.h>
#include <stddef.h>

int main(int argc, char **argv)
{
	void *library = argc == 3 && argv[1][0] == 'm' ? dlmopen(LM_ID_NEWLM, argv[2], RTLD_NOW) :
							 dlopen(argv[2], RTLD_NOW | RTLD_DEEPBIND);
	void **(*list)(int *) = library ? dlsym(library, "ibv_get_device_list") : NULL;
	int count = 0;

	if (!list)
		return 2;
	list(&count);
	return count == 0;
}
