/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "cases.h"

struct test_case {
	char name[128];
	const char *tags;
	void (*run)(void);
};

static struct test_case cases[1024];
static size_t case_count;

void register_case(const char *file, const char *name, const char *tags, void (*run)(void))
{
	CHECK(case_count < ARRAY_SIZE(cases));
	struct test_case *added = &cases[case_count++];
	const char *base = basename(file);
	int length = snprintf(added->name, sizeof(added->name), "%.*s::%s", (int)strcspn(base, "."),
			      base, name);

	CHECK(length < (int)sizeof(added->name));
	added->tags = tags;
	added->run = run;
}

int main(int argc, char **argv)
{
	if (argc != 2) {
		fprintf(stderr, "usage: %s --list | FILE::CASE\n", argv[0]);
		return 2;
	}
	if (!strcmp(argv[1], "--list")) {
		for (size_t i = 0; i < case_count; i++)
			printf("%s %s\n", cases[i].name, cases[i].tags);
		return 0;
	}
	for (size_t i = 0; i < case_count; i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	fprintf(stderr, "no case is named %s\n", argv[1]);
	return 2;
}
