/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The program is linked with another allocator than the C library's. */
#include <dlfcn.h>

#include "tour.h"

static void *library_of(const char *symbol)
{
	Dl_info info;

	CHECK(dladdr(MUST(dlsym(RTLD_DEFAULT, symbol)), &info));
	return info.dli_fbase;
}

static void check_allocator(void)
{
	CHECK(library_of("malloc") != library_of("gnu_get_libc_version"));
}

CASE(every_verb_works, PASSIVE)
{
	check_allocator();
	tour(take_step);
}

VARIANT_CASE(data_arrives, "shape=id64,id16-split")
{
	enum { BYTES = 4000, TARGET = RIG_MR_BYTES / 2 };
	struct rig rig = rig_start(8);
	struct ibv_sge sge = sge_at(rig.mr, 0, BYTES);

	check_allocator();
	for (unsigned int round = 0; round < 2; round++) {
		struct ibv_send_wr send = rig_send_wr(&rig, round, &sge, 1);

		fill_pattern(rig.memory, BYTES, round);
		CHECK_OK(rig_recv(&rig, round));
		CHECK_OK(rig_post(&rig, &send));
		rig_expect(&rig, round);
		rig_expect(&rig, round);
		CHECK(has_pattern(rig.memory + TARGET, BYTES, round));
		rig_reset_qp(&rig);
	}
	rig_close(&rig);
}
