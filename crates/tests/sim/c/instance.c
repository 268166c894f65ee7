/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What programs find outside the verbs: counters, the PCI bus, and RDMA netlink. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

#include "support.h"

CASE(port_counters_are_exact, "--devices=2")
{
	struct rig a = END(), b = END(.device = 1), datagram = END(.datagram = true);

	a.ah = ah_to(&a, &b);
	b.ah = ah_to(&b, &a);
	receive(&a, 0, 64);
	send_to(&b, a.qp->qp_num, 0, 1);
	EXPECT(&a, OK);
	receive(&b, 0, 64);
	send_to(&a, b.qp->qp_num, 0, 20);
	rdma(&a, &b, IBV_WR_RDMA_READ, 300);
	rdma(&a, &b, IBV_WR_RDMA_WRITE, 10000);
	for (int i = 0; i < 3; i++)
		EXPECT(&a, OK);
	rdma(&b, &a, IBV_WR_RDMA_READ, 4000);
	rdma(&b, &a, IBV_WR_RDMA_WRITE, 500);
	for (int i = 0; i < 4; i++)
		EXPECT(&b, OK);
	rdma(&a, &b, IBV_WR_RDMA_READ, MEMORY + 1);
	EXPECT(&a, BAD_LKEY);
	send_to(&datagram, 99, 0, 7);
	EXPECT(&datagram, OK);

	const struct { const char *name; uint64_t value; } expected[] = {
		{ "send_wrs", 2 }, { "send_bytes", 27 }, { "recv_wrs", 1 }, { "recv_bytes", 1 },
		{ "rdma_read_wrs", 1 }, { "rdma_read_bytes", 300 }, { "rdma_read_wr_err", 1 },
		{ "rdma_write_wrs", 1 }, { "rdma_write_bytes", 10000 }, { "rdma_write_wr_err", 0 },
		{ "rdma_read_resp_bytes", 4000 }, { "rdma_write_recv_bytes", 500 },
		{ "tx_bytes", 14027 }, { "tx_pkts", 5 }, { "rx_bytes", 801 }, { "rx_pkts", 3 },
		{ "rx_drops", 1 }, { "impaired_remote_conn_events", 0 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
		check_eq_at(__FILE__, __LINE__, expected[i].name, port_counter(expected[i].name),
			    expected[i].value);
}

CASE(a_counter_that_is_kept_open_moves)
{
	struct rig a = END();
	int file = open(PORT_COUNTERS "rdma_read_bytes", O_RDONLY);
	char text[32] = "";

	rdma(&a, &a, IBV_WR_RDMA_READ, 1234);
	WAIT_UNTIL(pread(file, text, sizeof(text) - 1, 0) > 0 && !strcmp(text, "1234\n"));
}

CASE(the_driver_counts_its_commands, "max_pd=1")
{
	struct ibv_context *context = open_device();
	uint64_t before = driver_counter("submitted_cmds");

	MUST(ibv_alloc_pd(context));
	CHECK_NULL(ibv_alloc_pd(context), ENOMEM);
	CHECK_EQ(driver_counter("submitted_cmds"), before + 2);
	CHECK_EQ(driver_counter("completed_cmds"), before + 2);
	CHECK_EQ(driver_counter("cmds_err"), 1);
	CHECK_EQ(driver_counter("alloc_pd_err"), 1);
	CHECK_EQ(driver_counter("create_qp_err"), 0);
	WAIT_UNTIL(driver_counter("keep_alive_rcvd") > 0);
}

CASE(nics_join_the_machines_own_on_the_pci_bus, "--devices=2")
{
	shell("cd /sys/bus/pci/devices && grep -qx 0xefa1 0efa:4f:00.0/device && test -e 0efa:50:00.0/config");
	/* The extra slash makes a path that efa-sim leaves alone. */
	shell("for own in //sys/bus/pci/devices/*; do grep -qs ^0xefa $own/device || ! test -e $own ||"
	      "  ls /sys/bus/pci/devices | grep -qx ${own##*/} || exit; done");
	shell("nic=/sys/bus/pci/devices/0efa:4f:00.0; ! test -e /sys/devices/system/node ||"
	      "  cmp $nic/local_cpus /sys/devices/system/node/node$(cat $nic/numa_node)/cpumap");
}

/* UCX sends the header and the rest of a request as two pieces. */
CASE(a_netlink_request_may_come_in_pieces)
{
	struct nlmsghdr header = { .nlmsg_len = NLMSG_HDRLEN + 8, .nlmsg_flags = NLM_F_REQUEST,
				   .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET) };
	struct { struct nlattr attribute; uint32_t value; } index = { { 8, RDMA_NLDEV_ATTR_DEV_INDEX }, 0 };
	struct iovec pieces[] = { { &header, sizeof(header) }, { &index, sizeof(index) } };
	int netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	char reply[1024];

	CHECK_EQ(sendmsg(netlink, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = 2 }, 0), header.nlmsg_len);
	ssize_t length = recv(netlink, reply, sizeof(reply), 0);

	CHECK(length > 0 && memmem(reply, length, "rdmap79s0", 10));
}

/* Leaves known objects for the test of the `rdma` tool, which it runs. */
CASE(the_rdma_tool, "manual")
{
	struct rig a = END();
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&a, 16);

	for (int i = 0; i < 99; i++)
		MUST(try_qp(&attr));
	rdma(&a, &a, IBV_WR_RDMA_WRITE, 4321);
	EXPECT(&a, OK);
	shell("rdma link && rdma resource && rdma statistic && rdma resource show qp &&"
	      "for kind in cq mr pd ctx; do rdma resource show $kind || exit; done &&"
	      "echo only && rdma resource show qp link rdmap79s0/1 lqpn 7");
}
