/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Several hosts, and breaking them while they run. Each case runs on host a. */
#include <signal.h>
#include <sys/wait.h>

#include "support.h"

#define HOSTS "--hosts=a,b,c,d@far "
#define JOIN(host) "--join \"$EFA_SIM_FOLDER\" --host " host

/* A process on another host, or in another run, that has receives posted. */
struct peer {
	FILE *output;
	union ibv_gid gid;
	uint32_t qp_num;
	int pid;
};

/* The peer itself. It tells its address, and stays until it is killed. */
CASE(peer, "manual")
{
	struct rig end = END(.datagram = getenv("DATAGRAM"));
	struct peer own = { .qp_num = end.qp->qp_num, .pid = getpid() };

	for (int i = 0; i < 32; i++)
		receive(&end, 0, 128);
	CHECK_OK(ibv_query_gid(end.context, 1, 0, &own.gid));
	CHECK(fwrite(&own, sizeof(own), 1, stdout) && !fflush(stdout));
	pause();
}

/* Starts a peer with these options of `efa-sim run`. */
static struct peer start_peer(const char *options)
{
	char command[256];
	struct peer peer;

	snprintf(command, sizeof(command), "exec \"$EFA_TEST_SIM\" run %s /proc/%d/exe cluster::peer",
		 options, getpid());
	FILE *output = MUST(popen(command, "r"));

	CHECK(fread(&peer, sizeof(peer), 1, output));
	peer.output = output;
	return peer;
}

static struct ibv_ah *try_ah(const struct rig *from, const struct peer *peer)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1, .grh.dgid = peer->gid };

	return ibv_create_ah(from->pd, &attr);
}

static void send_to_peer(const struct rig *from, const struct peer *peer, uint64_t id)
{
	struct ibv_ah *ah = MUST(try_ah(from, peer));

	CHECK_OK(post_send(from->qp, id, sge_at(from->mr, 0, 64), ah, peer->qp_num));
}

#define SEND(from, peer, status) (send_to_peer(from, peer, 0), EXPECT(from, status))

CASE(a_partition_silences_one_link_until_it_heals, HOSTS)
{
	struct rig a = END(), stranger = END();
	struct peer b = start_peer(JOIN("b")), c = start_peer(JOIN("c"));

	SEND(&a, &b, OK);
	ctl("partition b a");
	SEND(&a, &c, OK);
	CHECK_EQ(port_counter("retrans_pkts"), 0);
	double start = seconds_now();

	SEND(&a, &b, UNRESPONSIVE);
	CHECK(seconds_now() - start >= 0.1);
	SEND(&stranger, &b, UNREACHABLE);
	CHECK_EQ(port_counter("retrans_pkts"), 6);
	CHECK_EQ(port_counter("retrans_bytes"), 6 * 64);
	CHECK_EQ(port_counter("retrans_timeout_events"), 6);
	CHECK_EQ(port_counter("unresponsive_remote_events"), 2);
	ctl("heal a c");
	SEND(&a, &b, UNRESPONSIVE);
	ctl("heal");
	SEND(&a, &b, OK);
}

CASE(a_short_partition_only_delays, HOSTS "response_timeout_us=600000000")
{
	struct rig a = END();
	struct peer b = start_peer(JOIN("b"));

	ctl("partition a b");
	send_to_peer(&a, &b, 0);
	settle(&a);
	CHECK_POLL(&a, ENOENT);
	ctl("heal a b");
	EXPECT(&a, OK);
}

CASE(a_partition_swallows_datagrams, HOSTS)
{
	CHECK_OK(setenv("DATAGRAM", "1", 1));
	struct rig a = END(.datagram = true);
	struct peer b = start_peer(JOIN("b"));

	SEND(&a, &b, OK);
	ctl("partition a b");
	SEND(&a, &b, OK);
	CHECK_EQ(port_counter("tx_pkts"), 2);
	shell("\"$EFA_TEST_SIM\" run " JOIN("b") " grep -qx 1 " PORT_COUNTERS "rx_pkts");
}

CASE(the_timeout_runs_from_the_last_answer, "--devices=2")
{
	struct rig a = END(), b = END(.device = 1);

	a.ah = ah_to(&a, &b);
	for (int i = 0; i < 2; i++)
		send_to(&a, b.qp->qp_num, 0, 64);
	/* They wait for a receive for longer than the timeout. */
	usleep(200000);
	double start = seconds_now();

	ctl("partition local/0 local/rdmap80s0");
	EXPECT(&a, UNRESPONSIVE);
	CHECK(seconds_now() - start >= 0.1);
	EXPECT(&a, UNRESPONSIVE);
}

CASE(a_one_way_partition_loses_requests_one_way_and_answers_the_other, "--devices=2")
{
	struct rig a = END(), b = END(.device = 1);

	a.ah = ah_to(&a, &b);
	b.ah = ah_to(&b, &a);
	receive(&a, 0, 64);
	for (int i = 0; i < 3; i++)
		receive(&b, 0, 64);
	ctl("partition local/1 local/0 --one-way");
	send_to(&b, a.qp->qp_num, 0, 64);
	EXPECT(&b, UNREACHABLE);
	memset(b.memory, 1, 64);
	rdma(&a, &b, IBV_WR_RDMA_READ, 64);
	EXPECT(&a, UNREACHABLE);
	CHECK(all_bytes_are(a.memory, 64, 0));
	for (int i = 0; i < 2; i++)
		send_to(&a, b.qp->qp_num, 0, 64);
	for (int i = 0; i < 2; i++) {
		EXPECT(&b, OK);
		EXPECT(&a, UNREACHABLE);
	}
	CHECK_POLL(&b, ENOENT);
}

CASE(an_acknowledgement_that_comes_late_brings_no_duplicate, "--devices=2 response_timeout_us=600000000")
{
	struct rig a = END(), b = END(.device = 1);

	a.ah = ah_to(&a, &b);
	for (int i = 0; i < 2; i++)
		receive(&b, 0, 64);
	ctl("partition local/1 local/0 --one-way");
	send_to(&a, b.qp->qp_num, 0, 64);
	EXPECT(&b, OK);
	CHECK_POLL(&a, ENOENT);
	ctl("heal local/0 local/1");
	EXPECT(&a, OK);
	CHECK_POLL(&b, ENOENT);
}

CASE(a_slow_link_holds_up_only_its_own_requests, HOSTS)
{
	struct rig a = END();
	struct peer b = start_peer(JOIN("b")), c = start_peer(JOIN("c"));

	ctl("delay a b 10min");
	send_to_peer(&a, &b, 1);
	send_to_peer(&a, &c, 2);
	CHECK_EQ(EXPECT(&a, OK).wr_id, 2);
	/* This is longer than the timeout, which must not start before the request arrives. */
	ctl("delay a b 300ms");
	CHECK_EQ(EXPECT(&a, OK).wr_id, 1);
	double start = seconds_now();

	SEND(&a, &b, OK);
	CHECK(seconds_now() - start >= 0.3);
}

CASE(a_peer_in_another_zone_has_no_ah, HOSTS)
{
	struct rig a = END();
	struct peer far = start_peer(JOIN("d"));

	CHECK_NULL(try_ah(&a, &far), EINVAL);
}

CASE(a_peer_in_another_run_has_no_ah)
{
	struct rig a = END();
	struct peer other = start_peer("");

	CHECK_NULL(try_ah(&a, &other), EINVAL);
	CHECK_OK(kill(other.pid, SIGKILL));
	pclose(other.output);
}

CASE(a_killed_host_is_silent_until_it_is_joined_again, HOSTS)
{
	struct rig a = END();
	struct peer b = start_peer(JOIN("b")), c = start_peer(JOIN("c"));

	SEND(&a, &b, OK);
	ctl("kill-host b");
	CHECK(kill(b.pid, 0) && errno == ESRCH);
	CHECK_EQ(WTERMSIG(pclose(b.output)), SIGKILL);
	SEND(&a, &b, UNRESPONSIVE);
	/* A live NIC would answer that it has no such QP. */
	b.qp_num = 99;
	SEND(&a, &b, UNRESPONSIVE);
	SEND(&a, &c, OK);

	struct peer again = start_peer(JOIN("b"));

	CHECK(!memcmp(&again.gid, &b.gid, sizeof(b.gid)));
	SEND(&a, &again, OK);
	SEND(&a, &b, BAD_DEST_QP);
}

CASE(a_fault_hits_its_own_place_until_it_is_cleared, HOSTS "--devices=2")
{
	struct rig first = END(), second = END(.device = 1);

	ctl("fault status:code=bad-ah --on b");
	ctl("fault status:code=aborted --on a/1");
	rdma(&first, &first, IBV_WR_RDMA_READ, 8);
	EXPECT(&first, OK);
	rdma(&second, &second, IBV_WR_RDMA_READ, 8);
	EXPECT(&second, ABORTED);
	ctl("fault command:name=alloc-pd,errno=EBUSY");
	CHECK_NULL(ibv_alloc_pd(first.context), EBUSY);
	ctl("clear-faults");
	MUST(ibv_alloc_pd(first.context));
	rdma(&second, &second, IBV_WR_RDMA_READ, 8);
	EXPECT(&second, OK);

	ctl("fault firmware-hang --on a/rdmap80s0");
	CHECK_NULL(ibv_alloc_pd(second.context), ETIME);
	MUST(ibv_alloc_pd(first.context));
}
