// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Pages larger than 4 KiB, as on many Arm hosts. */
#include "rig.h"

#include <dlfcn.h>
#include <sys/auxv.h>
#include <sys/mman.h>

/* Both providers and efa-sim get the page size here, and efa-sim refuses a mapping of the wrong length. */
static long pretended_page_size;

long sysconf(int name)
{
	return name == _SC_PAGESIZE && pretended_page_size ? pretended_page_size : NEXT(sysconf)(name);
}

unsigned long getauxval(unsigned long name)
{
	return name == AT_PAGESZ ? (unsigned long)sysconf(_SC_PAGESIZE) : NEXT(getauxval)(name);
}

void *mmap(void *address, size_t length, int access, int flags, int fd, off_t offset)
{
	if (pretended_page_size && !address) {
		uintptr_t room = (uintptr_t)NEXT(mmap)(NULL, length + 2 * pretended_page_size, PROT_NONE,
						       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		address = (void *)((room + pretended_page_size) & -pretended_page_size);
		flags |= MAP_FIXED;
	}
	return NEXT(mmap)(address, length, access, flags, fd, offset);
}

static bool is_mapped(const void *address)
{
	return !msync((void *)address, 1, MS_ASYNC);
}

VARIANT_CASE(queues_are_mapped_by_whole_pages, "shape=id64,id16-split with_page_size=16384,65536")
{
	const long page = pretended_page_size = setting("with_page_size");
	struct rig rig = rig_start(64);
	struct efadv_wq_attr sq, rq;

	CHECK_OK(efadv_query_qp_wqs(rig.qp, &sq, &rq, sizeof(sq)));
	for (uint64_t wr_id = 0; wr_id < 2; wr_id++) {
		CHECK_OK(rig_recv(&rig, wr_id));
		CHECK_OK(rig_send(&rig, wr_id));
		rig_expect(&rig, wr_id);
		rig_expect(&rig, wr_id);
	}
	const void *parts[] = { sq.buffer, sq.doorbell, rq.buffer, rq.doorbell };

	rig_close(&rig);
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		const char *start = (char *)((uintptr_t)parts[i] & -page);

		CHECK(!is_mapped(start) && !is_mapped(start + page - 4096));
	}
}
