/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Loads one host of an efa-sim cluster. It reads requests of the form "WHAT COUNT", and answers each
 * with the seconds of processor time that the server, whose pid is the argument, has used so far.
 */
#include <sys/resource.h>
#include <time.h>

#include "rig.h"

enum { MOST_DEVICES = 32, DEPTH = 16 };

static struct ibv_device **devices;
static struct rig rigs[MOST_DEVICES];
static int rig_count;

/* Opens the first `count` devices, with one of each object but for a QP. */
static void set_up_devices(int count)
{
	for (; rig_count < count; rig_count++) {
		rigs[rig_count] = RIG(.device = rig_count, .depth = DEPTH);
		rig_destroy_qp(&rigs[rig_count]);
	}
}

/* Brings QPs to RTS, on each device in turn. */
static void add_qps(int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rigs[i % rig_count], DEPTH);

		make_qp(&attr);
	}
}

static void add_contexts(int count)
{
	for (int i = 0; i < count; i++)
		MUST(ibv_open_device(devices[0]));
}

/* Makes AHs for addresses that all differ, and then makes the rig's own the newest. */
static void add_ahs(int count)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfd } };

	CHECK_OK(ibv_destroy_ah(rigs[0].ah));
	for (int i = 0; i < count; i++) {
		attr.grh.dgid.global.interface_id++;
		MUST(ibv_create_ah(rigs[0].pd, &attr));
	}
	rigs[0].ah = make_ah(rigs[0].pd);
}

/* A new QP sends to itself, a ring at a time. */
static void send_messages(int count)
{
	struct rig *rig = &rigs[0];

	rig_add_qp(rig, rig_qp_attr(rig, RIG_CQ_DEPTH / 2), NULL);
	rig->peer = rig->qp->qp_num;
	for (int sent = 0; sent < count; sent += RIG_CQ_DEPTH / 2) {
		for (int i = 0; i < RIG_CQ_DEPTH / 2; i++)
			CHECK_OK(rig_recv(rig, 0));
		CHECK_OK(rig_send_batch(rig, 0, RIG_CQ_DEPTH / 2));
		for (int i = 0; i < RIG_CQ_DEPTH; i++)
			CHECK_EQ(rig_wait(rig).status, IBV_WC_SUCCESS);
	}
}

static void idle(int milliseconds)
{
	usleep(milliseconds * 1000);
}

static const struct {
	const char *name;
	void (*carry_out)(int count);
} requests[] = {
	{ "devices", set_up_devices }, { "qps", add_qps },	   { "contexts", add_contexts },
	{ "ahs", add_ahs },	       { "sends", send_messages }, { "idle", idle },
};

static double seconds_on(clockid_t clock)
{
	struct timespec time;

	CHECK_OK(clock_gettime(clock, &time));
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	struct rlimit files;
	clockid_t server;
	char name[16];
	int count;

	CHECK(argc == 2 && !clock_getcpuclockid(atoi(argv[1]), &server));
	CHECK_OK(getrlimit(RLIMIT_NOFILE, &files));
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ files.rlim_max, files.rlim_max }));
	devices = MUST(ibv_get_device_list(NULL));
	while (scanf("%15s %d", name, &count) == 2) {
		size_t found = 0;

		while (strcmp(requests[found].name, name))
			CHECK(++found < ARRAY_SIZE(requests));
		requests[found].carry_out(count);
		printf("%f %d\n", seconds_on(server), count);
		fflush(stdout);
	}
	return 0;
}
