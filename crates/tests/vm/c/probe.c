// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Questions for a kernel that no change to a single command asks. Each case prints its answers and
 * expects nothing: its output is compared between kernels.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "privilege.h"

static void answer(const char *question, int error)
{
	printf("%s: %s\n", question, error ? strerrorname_np(error) : "ok");
}

/* For a call that gives NULL and sets errno. */
#define ANSWER_MADE(question, call) answer(question, (call) ? 0 : errno)

static void *map_page(void *at, int protection)
{
	void *page = mmap(at, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	CHECK(page != MAP_FAILED);
	return page;
}

static int set_controlled_qkey(struct rig *rig)
{
	return ibv_modify_qp(rig->qp, &(struct ibv_qp_attr){ .qkey = 1u << 31 }, IBV_QP_QKEY);
}

static int attach(struct ibv_qp *qp, struct ibv_comp_cntr *counter, uint32_t operations)
{
	return ibv_qp_attach_comp_cntr(qp, counter, &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = operations });
}

static struct ibv_comp_cntr *try_counter(struct ibv_context *context)
{
	return ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 });
}

CASE(objects)
{
	struct rig rig = RIG(.with_channel = true, .counted = IBV_QP_ATTACH_COMP_CNTR_OP_SEND);
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&rig, 16);
	struct ibv_qp *qp = MUST(try_qp(&attr));
	struct ibv_ah_attr address = { .port_num = 1 };

	drop_privileges();
	ANSWER_MADE("an AH for no address", ibv_create_ah(rig.pd, &address));
	CHECK_OK(ibv_query_gid(rig.context, 1, 0, &address.grh.dgid));
	ANSWER_MADE("an AH that is not global", ibv_create_ah(rig.pd, &address));
	answer("destroying a PD in use", ibv_dealloc_pd(rig.pd));
	answer("destroying a CQ in use", ibv_destroy_cq(rig.cq));
	answer("destroying a counter in use", ibv_destroy_comp_cntr(rig.counter));
	answer("attaching a counter in RTS", attach(rig.qp, rig.counter, IBV_QP_ATTACH_COMP_CNTR_OP_RECV));
	answer("attaching a counter", attach(qp, rig.counter, IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ));
	answer("attaching it again", attach(qp, rig.counter, IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ));
	attr.cap.max_send_wr = attr.cap.max_recv_wr = 0;
	ANSWER_MADE("a QP with no queues", try_qp(&attr));
	attr = rig_qp_attr(&rig, 16);
	for (attr.qp_type = 0; attr.qp_type <= IBV_QPT_XRC_RECV; attr.qp_type++) {
		printf("a QP of type %d", attr.qp_type);
		ANSWER_MADE("", try_qp(&attr));
	}
	answer("a controlled qkey without privilege", set_controlled_qkey(&rig));
}

CASE(with_privilege)
{
	struct rig rig = rig_start(16);

	answer("a controlled qkey with privilege", set_controlled_qkey(&rig));
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	ANSWER_MADE("a page under a limit of none", ibv_reg_mr(rig.pd, rig.memory, 1, 0));
}

/* Every pair of states, with the attributes that the move requires. The current state is claimed or real. */
CASE(transitions)
{
	const enum ibv_qp_state way[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR };

	for (int datagram = 0; datagram < 2; datagram++) {
		struct rig rig = RIG(.datagram = datagram);

		for (size_t round = 0; round < ARRAY_SIZE(way) * 8 * 2; round++) {
			size_t steps = round % ARRAY_SIZE(way), to = round / ARRAY_SIZE(way) % 8;
			bool claims = round >= ARRAY_SIZE(way) * 8;
			struct ibv_qp_attr attr = { .qp_state = to, .cur_qp_state = IBV_QPS_RTS };
			struct ibv_qp_init_attr init;

			for (size_t step = 0; step <= steps; step++)
				CHECK_OK(move_qp(rig.qp, way[step]));
			int error = claims ? ibv_modify_qp(rig.qp, &attr, IBV_QP_CUR_STATE | (to ? IBV_QP_STATE : 0)) :
					     move_qp(rig.qp, to);

			CHECK_OK(ibv_query_qp(rig.qp, &attr, IBV_QP_STATE, &init));
			printf("%s from state %d%s to %zu: %s in %d\n", datagram ? "UD" : "SRD", way[steps],
			       claims ? ", said to be RTS," : "", to, error ? strerrorname_np(error) : "ok", attr.qp_state);
		}
	}
}

/* Sends a byte to a region that `disturb` has changed, and says whether the program can see it. */
static void receive_after(struct rig *rig, const char *question, void (*disturb)(void *page))
{
	uint8_t *page = map_page(NULL, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = MUST(ibv_reg_mr(rig->pd, page, 4096, IBV_ACCESS_LOCAL_WRITE));

	disturb(page);
	rig->memory[0] = 1;
	CHECK_OK(post_recv(rig->qp, 0, sge_at(mr, 0, 1)));
	CHECK_OK(post_send(rig->qp, 0, sge_at(rig->mr, 0, 1), rig->ah, rig->peer));
	CHECK(rig_wait(rig).status == IBV_WC_SUCCESS && rig_wait(rig).status == IBV_WC_SUCCESS);
	printf("a region that was %s: the data is %s\n", question, *page ? "seen" : "not seen");
}

static void make_read_only(void *page) { CHECK_OK(mprotect(page, 4096, PROT_READ)); }

CASE(memory)
{
	struct rig rig = rig_start(16);
	struct efadv_wq_attr sq, rq;
	struct efadv_cq_attr cq;
	int memfd = memfd_create("plain", 0), zero = open("/dev/zero", O_RDWR);
	void *read_only = map_page(NULL, PROT_READ);

	receive_after(&rig, "made read-only", make_read_only);
	ANSWER_MADE("reading read-only memory", ibv_reg_mr(rig.pd, read_only, 4096, IBV_ACCESS_REMOTE_READ));
	ANSWER_MADE("writing read-only memory", ibv_reg_mr(rig.pd, read_only, 4096, IBV_ACCESS_LOCAL_WRITE));
	ANSWER_MADE("reading memory with no rights", ibv_reg_mr(rig.pd, map_page(NULL, PROT_NONE), 4096, 0));
	CHECK_OK(efadv_query_qp_wqs(rig.qp, &sq, &rq, sizeof(sq)));
	CHECK_OK(efadv_query_cq(rig.cq, &cq, sizeof(cq)));
	ANSWER_MADE("registering the send ring", ibv_reg_mr(rig.pd, sq.buffer, 64, IBV_ACCESS_LOCAL_WRITE));
	ANSWER_MADE("registering a doorbell", ibv_reg_mr(rig.pd, sq.doorbell, 4, IBV_ACCESS_LOCAL_WRITE));
	ANSWER_MADE("registering the receive ring", ibv_reg_mr(rig.pd, rq.buffer, 64, IBV_ACCESS_LOCAL_WRITE));
	ANSWER_MADE("registering a CQ's ring", ibv_reg_mr(rig.pd, cq.buffer, 64, 0));
	CHECK_OK(ftruncate(memfd, 65536));
	ANSWER_MADE("a region in a plain memfd", ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, memfd, 0));
	ANSWER_MADE("a CQ in a plain memfd", try_dmabuf_cq(rig.context, 16, memfd, 0, 65536, NULL));
	ANSWER_MADE("a region in a file that is no dmabuf", ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, zero, 0));
}

CASE(locked_memory)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	uint8_t *memory = MUST(aligned_alloc(4096, 5 * 4096));

	drop_privileges();
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 4 * 4096, 4 * 4096 }));
	ANSWER_MADE("five pages under a limit of four", ibv_reg_mr(pd, memory, 5 * 4096, 0));
	struct ibv_mr *mr = MUST(ibv_reg_mr(pd, memory + 1, 2 * 4096, 0));

	ANSWER_MADE("the same pages again", ibv_reg_mr(pd, memory, 2 * 4096, 0));
	ANSWER_MADE("a counter with one page left", try_counter(context));
	CHECK_OK(ibv_dereg_mr(mr));
	ANSWER_MADE("a counter with four pages left", try_counter(context));
	ANSWER_MADE("three pages beside a counter", ibv_reg_mr(pd, memory, 3 * 4096, 0));
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	ANSWER_MADE("a page under a limit of none", ibv_reg_mr(pd, memory, 1, 0));
	ANSWER_MADE("a CQ under a limit of none", ibv_create_cq(context, 16, NULL, NULL, 0));
}

CASE(without_counters)
{
	struct ibv_context *context = open_device();
	struct ibv_comp_cntr_caps caps;

	answer("the caps of counters that the device lacks", ibv_query_comp_cntr_caps(context, &caps));
	ANSWER_MADE("a counter that the device lacks", try_counter(context));
}

/* The fault stops the firmware at the first work request. */
CASE(stopped_firmware)
{
	struct rig rig = RIG(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_SEND), spare = rig_open();
	struct ibv_comp_cntr *counter = MUST(try_counter(rig.context));
	struct ibv_async_event event;
	struct ibv_port_attr port;
	struct ibv_wc wc;

	CHECK_OK(rig_send(&rig, 1));
	ANSWER_MADE("the first command after the firmware stopped", ibv_alloc_pd(rig.context));
	ANSWER_MADE("the second", ibv_alloc_pd(rig.context));
	ANSWER_MADE("opening the device", ibv_open_device(rig.context->device));
	answer("querying the port", ibv_query_port(rig.context, 1, &port));
	answer("querying a region", efadv_query_mr(rig.mr, &(struct efadv_mr_attr){ 0 }, sizeof(struct efadv_mr_attr)));
	printf("completions: %d\n", ibv_poll_cq(rig.cq, 1, &wc));
	CHECK_OK(fcntl(rig.context->async_fd, F_SETFL, O_NONBLOCK));
	answer("taking an event", ibv_get_async_event(rig.context, &event) ? errno : 0);
	answer("destroying an AH", ibv_destroy_ah(rig.ah));
	answer("destroying a region", ibv_dereg_mr(rig.mr));
	answer("destroying a QP", ibv_destroy_qp(rig.qp));
	answer("destroying a CQ whose QP is left", ibv_destroy_cq(rig.cq));
	answer("destroying a PD whose QP is left", ibv_dealloc_pd(rig.pd));
	answer("destroying a counter whose QP is left", ibv_destroy_comp_cntr(rig.counter));
	answer("destroying an unused CQ", ibv_destroy_cq(spare.cq));
	answer("setting a counter", ibv_set_comp_cntr(counter, 1));
	answer("destroying an unused counter", ibv_destroy_comp_cntr(counter));
}
