// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* For LD_AUDIT: the dynamic linker finds no file whose name starts with a word of $HIDE. */
#include <link.h>
#include <stdlib.h>
#include <string.h>

unsigned int la_version(unsigned int version)
{
	return version < LAV_CURRENT ? version : LAV_CURRENT;
}

char *la_objsearch(const char *path, __attribute__((unused)) uintptr_t *cookie,
		   __attribute__((unused)) unsigned int stage)
{
	const char *slash = strrchr(path, '/'), *word = getenv("HIDE");

	while (slash && word && *word) {
		size_t length = strcspn(word, " ");

		if (!strncmp(slash + 1, word, length))
			return "/nonexistent/hidden.so";
		word += length + strspn(word + length, " ");
	}
	return (char *)path;
}
