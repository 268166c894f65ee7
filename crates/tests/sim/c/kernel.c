/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The kernel's checks, met without libibverbs' help, and what programs find around the device. */
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "support.h"

struct query {
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[3];
};

static uint8_t port_reply[48];

/* A valid query of the port, with an unknown optional attribute at its end. */
static struct query port_query(void)
{
	return (struct query){
		{ .length = sizeof(struct query), .method_id = UVERBS_METHOD_QUERY_PORT,
		  .num_attrs = 3, .driver_id = 17 },
		{ { .attr_id = 0, .len = 8, .data = 1 },
		  { .attr_id = 1, .len = sizeof(port_reply), .data = (uintptr_t)port_reply },
		  { .attr_id = 99 } },
	};
}

#define REFUSED(change, error)                                                 \
	do {                                                                   \
		struct query query = port_query();                             \
		query.change;                                                  \
		CHECK_EQ(ioctl(device, RDMA_VERBS_IOCTL, &query) ? errno : 0, error); \
	} while (0)

CASE(malformed_ioctls)
{
	int device = open_device()->cmd_fd;
	struct query valid = port_query();

	CHECK_OK(ioctl(device, RDMA_VERBS_IOCTL, &valid));
	CHECK_EQ(valid.attributes[1].flags, UVERBS_ATTR_F_VALID_OUTPUT);
	REFUSED(header.length++, EINVAL);
	REFUSED(header.driver_id++, EINVAL);
	REFUSED(header.reserved2++, EPROTONOSUPPORT);
	REFUSED(header.method_id = 99, EPROTONOSUPPORT);
	REFUSED(attributes[2].flags = UVERBS_ATTR_F_MANDATORY, EPROTONOSUPPORT);
	REFUSED(attributes[2] = query.attributes[0], EINVAL);
	REFUSED(attributes[0].attr_id = 98, EINVAL);
	REFUSED(attributes[0].len = 4, EINVAL);
	REFUSED(attributes[0].flags = 4, 0);
	REFUSED(attributes[0].attr_data.reserved++, EINVAL);
	REFUSED(attributes[1].data = 8, EFAULT);
	CHECK(ioctl(device, RDMA_VERBS_IOCTL, NULL) && errno == EFAULT);
}

static int try_mmap(int device, size_t length, int flags, off_t key)
{
	void *mapping = mmap(NULL, length, PROT_READ, flags, device, key);

	return mapping == MAP_FAILED ? errno : munmap(mapping, length);
}

CASE(mmap_takes_only_a_live_key_at_its_length)
{
	struct ibv_context *context = open_device();
	struct ibv_cq *cq = MUST(ibv_create_cq(context, 1, NULL, NULL, 0));
	off_t first_key = 1 << 20, page = sysconf(_SC_PAGESIZE);

	CHECK_OK(try_mmap(context->cmd_fd, page, MAP_SHARED, first_key));
	CHECK_EQ(try_mmap(context->cmd_fd, 2 * page, MAP_SHARED, first_key), EINVAL);
	CHECK_EQ(try_mmap(context->cmd_fd, page, MAP_PRIVATE, first_key), EINVAL);
	CHECK(ftruncate(context->cmd_fd, 0) != 0);
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK_EQ(try_mmap(context->cmd_fd, page, MAP_SHARED, first_key), EINVAL);
}

CASE(objects_in_use_stay)
{
	struct rig a = END();

	CHECK_EQ(ibv_destroy_cq(a.cq), EBUSY);
	CHECK_EQ(ibv_dealloc_pd(a.pd), EBUSY);
	CHECK_EQ(move_qp(a.qp, IBV_QPS_RTR), EINVAL);
}

static uint32_t second_qp_number(void)
{
	CHECK_OK(ibv_destroy_qp(END().qp));
	return END().qp->qp_num;
}

CASE(qp_numbers_are_reused) { CHECK_EQ(second_qp_number(), 0); }
CASE(or_get_other_high_bits, "qp_number_reuse=false") { CHECK_EQ(second_qp_number(), 256); }

CASE(fork_is_known_to_be_safe)
{
	open_device();
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
}

CASE(found_without_netlink, "netlink=false")
{
	CHECK_EQ(ibv_get_device_index(open_device()->device), -1);
}

CASE(sys_and_dev_named_outright)
{
	char path[PATH_MAX];
	struct stat node;

	MUST(realpath("/sys/class/infiniband/rdmap79s0/device", path));
	CHECK(!strcmp(path, "/sys/devices/pci0efa:4f/0efa:4f:00.0"));
	MUST(fgets(path, sizeof(path), MUST(fopen(strcat(path, "/device"), "r"))));
	CHECK(!strcmp(path, "0xefa1\n"));
	CHECK(!stat("/dev/infiniband/uverbs0", &node) && S_ISCHR(node.st_mode));
}

CASE(passive_leaves_the_rings_alone, "--passive")
{
	struct rig a = END();
	struct ibv_wc wc;

	send_to(&a, 200, 0, 1);
	ring(rings_of(&a).rq.doorbell, 60000);
	settle(&a);
	CHECK_EQ(ibv_poll_cq(a.cq, 1, &wc), 0);
}

CASE(passive_keeps_memory_flat, "--passive")
{
	struct rig a = END();
	struct ibv_qp_init_attr_ex attr = qp_attr(a.pd, a.cq, 16, OPS_SEND);
	size_t heap = 0;

	for (int i = 0; i < 5000; i++) {
		CHECK_OK(ibv_destroy_qp(MUST(try_qp(&attr))));
		if (i == 100)
			heap = mallinfo2().uordblks;
	}
	CHECK(mallinfo2().uordblks <= heap + 4096);
}
