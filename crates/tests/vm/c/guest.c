// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Cases that only a real kernel can run. */
#include <arpa/inet.h>
#include <sys/mman.h>

#include "rig.h"

#define PAGE 4096ul

/* Moves data by RDMA between the rig's own memory and a remote address. */
static void transfer(struct rig *rig, bool writes, uint32_t rkey, uint64_t address, uint32_t length)
{
	ibv_wr_start(rig->qpx);
	(writes ? ibv_wr_rdma_write : ibv_wr_rdma_read)(rig_wr(rig, 1), rkey, address);
	rig_wr_sge(rig, 0, length);
	rig_wr_address(rig);
	CHECK_OK(ibv_wr_complete(rig->qpx));
	rig_expect(rig, 1);
}

/*
 * The driver puts up to four pages in its command, and a longer list in one buffer. Only a list of
 * over 4 MiB is sure to be scattered. So that the guest need not have the 2 GiB which that
 * describes, the largest region has the same file in it many times.
 */
CASE(each_kind_of_page_list)
{
	const size_t file_bytes = 1021 * PAGE, lengths[] = { 3 * PAGE, 100 * PAGE, 520 * file_bytes };
	uint8_t *memory = mmap(NULL, lengths[2], PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	struct rig rig = rig_start(16);
	int file = memfd_create("pages", 0);

	CHECK_OK(ftruncate(file, file_bytes));
	for (size_t at = 0; at < lengths[2]; at += file_bytes)
		CHECK(mmap(memory + at, file_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == memory + at);
	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		struct ibv_mr *mr = MUST(ibv_reg_mr(rig.pd, memory + 1, lengths[i] - 1, ACCESS_ALL));

		/* At the start, the middle and the end, each across the boundary of a page. */
		for (size_t place = 0; place < 3; place++) {
			uint8_t *target = memory + 1 + place * (lengths[i] - PAGE - 2) / 2;

			fill_pattern(rig.memory, PAGE + 1, 3 * i + place);
			transfer(&rig, true, mr->rkey, (uintptr_t)target, PAGE + 1);
			CHECK(has_pattern(target, PAGE + 1, 3 * i + place));
		}
		CHECK_OK(ibv_dereg_mr(mr));
	}
}

static uint64_t hardware_counter(struct rig *rig, const char *name)
{
	char path[512];
	uint64_t value;

	snprintf(path, sizeof(path), "%s/%s", rig->context->device->ibdev_path, name);
	FILE *file = MUST(fopen(path, "r"));

	CHECK_EQ(fscanf(file, "%lu", &value), 1);
	fclose(file);
	return value;
}

#define PORT_COUNTER(name) hardware_counter(&rig, "ports/1/hw_counters/" name)

/* It needs a device that nothing has used. */
CASE(statistics_and_keep_alives_reach_sysfs)
{
	struct rig rig = rig_start(16);
	uint64_t keep_alives = hardware_counter(&rig, "hw_counters/keep_alive_rcvd");

	CHECK_OK(rig_recv(&rig, 1));
	CHECK_OK(rig_send(&rig, 1));
	rig_expect(&rig, 1);
	rig_expect(&rig, 1);
	transfer(&rig, false, rig.mr->rkey, (uintptr_t)rig.memory + PAGE, 100);
	/* The core reads the device's statistics again only when its copy has aged. */
	WAIT_UNTIL(PORT_COUNTER("rdma_read_bytes") == 100);
	CHECK(PORT_COUNTER("rdma_read_wrs") == 1 && PORT_COUNTER("rdma_read_resp_bytes") == 100);
	CHECK(PORT_COUNTER("send_wrs") == 1 && PORT_COUNTER("send_bytes") == 8);
	CHECK(PORT_COUNTER("recv_wrs") == 1 && PORT_COUNTER("recv_bytes") == 8);
	CHECK(PORT_COUNTER("tx_pkts") >= 2 && PORT_COUNTER("rx_bytes") >= 108 && PORT_COUNTER("rx_drops") == 0);
	WAIT_UNTIL(hardware_counter(&rig, "hw_counters/keep_alive_rcvd") > keep_alives);
	CHECK_EQ(hardware_counter(&rig, "hw_counters/no_completion_cmds"), 0);
}

/* Posts one WQE more than the device takes at once, by ringing the doorbell itself. */
CASE(too_large_a_batch)
{
	struct rig rig = rig_start(16);
	struct efadv_wq_attr sq, rq;

	CHECK_OK(efadv_query_qp_wqs(rig.qp, &sq, &rq, sizeof(sq)));
	*(volatile uint32_t *)sq.doorbell = sq.max_batch + 1;
}

/*
 * Two guests run this at once, each with the other's GID in EFA_TEST_PEER. Their devices are new,
 * so both QPs have the same number. Each says where its memory is, reads the other's, and says so.
 */
CASE(meet_another_guest)
{
	const uint32_t length = 1 << 20;
	struct rig rig = RIG(.mr_bytes = length + PAGE);
	struct ibv_mr *offered = make_mr(rig.pd, length, IBV_ACCESS_REMOTE_READ);
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1 };
	struct offer {
		uint64_t address;
		uint32_t rkey, seed;
	} *offers = (void *)(rig.memory + length);

	CHECK_EQ(inet_pton(AF_INET6, MUST(getenv("EFA_TEST_PEER")), &address.grh.dgid), 1);
	rig.ah = MUST(ibv_create_ah(rig.pd, &address));
	offers[0] = (struct offer){ (uintptr_t)offered->addr, offered->rkey, address.grh.dgid.raw[15] };
	fill_pattern(offered->addr, length, offers[0].seed);
	for (int round = 0; round < 2; round++) {
		CHECK_OK(post_recv(rig.qp, 0, sge_at(rig.mr, length + sizeof(*offers), sizeof(*offers))));
		CHECK_OK(post_send(rig.qp, 1, sge_at(rig.mr, length, sizeof(*offers)), rig.ah, rig.peer));
		for (int done = 0; done < 2;) {
			struct ibv_wc wc = rig_wait(&rig);

			if (round || wc.status != IBV_WC_REM_INV_RD_REQ_ERR) {
				CHECK_EQ(wc.status, IBV_WC_SUCCESS);
				done++;
				continue;
			}
			/* The other guest has not made its QP yet. */
			usleep(10000);
			CHECK_OK(post_send(rig.qp, 1, sge_at(rig.mr, length, sizeof(*offers)), rig.ah, rig.peer));
		}
		if (!round) {
			CHECK(offers[1].seed != offers[0].seed);
			transfer(&rig, false, offers[1].rkey, offers[1].address, length);
			CHECK(has_pattern(rig.memory, length, offers[1].seed));
		}
	}
}
