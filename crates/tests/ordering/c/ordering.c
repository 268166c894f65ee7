// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Takes each data path once, and says where the device's memory is and what each call should do to
 * it. On x86-64 it also prints every instruction of those calls. Elsewhere an emulator logs them,
 * and a call of efadv_query_ah() marks each beginning and end.
 *
 * Usage: ordering SUB_CQS
 */
#include <signal.h>

#include "rig.h"
#include "stepper.h"

/* The longest list crosses several batches, and two of them wrap the ring. */
enum { DEPTH = 32, LONGEST = 20, DMABUF_SIZE = 65536 };

static struct ibv_ah *ah;
static struct ibv_cq_ex *cq;
static struct ibv_qp *qp;
static struct puppet_cq ring;
static struct puppet_qp puppet;

#ifdef __x86_64__
static volatile sig_atomic_t stepping;

/* Only library calls are stepped, and they print nothing, so printing here is safe. */
static bool print_step(greg_t *registers, bool breakpoint)
{
	uint64_t code[2];

	(void)breakpoint;
	memcpy(code, (void *)registers[REG_RIP], sizeof(code));
	printf("step %llx %lx %lx", registers[REG_RIP], code[0], code[1]);
	for (unsigned int number = 0; number < 16; number++)
		printf(" %llx", numbered_register(registers, number));
	putchar('\n');
	return stepping;
}

static void trace(bool on)
{
	stepping = on;
	if (!on)
		return;
	on_each_step(print_step);
	start_stepping();
}
#else
static void trace(bool on)
{
	(void)on;
	CHECK_OK(efadv_query_ah(ah, &(struct efadv_ah_attr){ 0 }, sizeof(struct efadv_ah_attr)));
}
#endif

/* Traces a call, and announces how many WQEs and descriptors it must store and how many completions it must read. */
#define TRACED(wqes, descriptors, completions, call)                                  \
	do {                                                                          \
		printf("call %x %x %x %s\n", wqes, descriptors, completions, #call);  \
		trace(true);                                                          \
		call;                                                                 \
		trace(false);                                                         \
	} while (0)

static uint8_t payload[80];
static uint32_t max_inline;

/* The list goes on to an invalid request if `then_fail`. */
static void send_list(int count, int flags, bool then_fail)
{
	struct ibv_sge sge = { (uintptr_t)payload, max_inline, 0 };
	struct ibv_send_wr wrs[LONGEST + 1], *bad;

	for (int i = 0; i < count + then_fail; i++)
		wrs[i] = (struct ibv_send_wr){
			.next = i + 1 < count + then_fail ? &wrs[i + 1] : NULL,
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = i < count ? IBV_WR_SEND : IBV_WR_RDMA_READ,
			.send_flags = IBV_SEND_SIGNALED | flags,
			.wr.ud.ah = ah,
		};
	CHECK_EQ(ibv_post_send(qp, wrs, &bad), then_fail ? EINVAL : 0);
}

static void send_session(int count, bool abort)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(ex);
	ex->wr_flags = IBV_SEND_SIGNALED;
	for (int i = 0; i < count; i++) {
		if (i % 2) {
			ibv_wr_send(ex);
			ibv_wr_set_inline_data(ex, payload, max_inline);
		} else {
			ibv_wr_rdma_write(ex, 0, 0);
			ibv_wr_set_sge(ex, 0, 0, 0);
		}
		ibv_wr_set_ud_addr(ex, ah, 0, 0);
	}
	if (abort)
		ibv_wr_abort(ex);
	else
		CHECK_OK(ibv_wr_complete(ex));
}

static void recv_list(int count, int sges_each)
{
	struct ibv_recv_wr wrs[LONGEST], *bad;
	struct ibv_sge sges[2] = { 0 };

	for (int i = 0; i < count; i++)
		wrs[i] = (struct ibv_recv_wr){ 0, i + 1 < count ? &wrs[i + 1] : NULL, sges, sges_each };
	CHECK_OK(ibv_post_recv(qp, wrs, &bad));
}

static void drain_plain(int batch)
{
	struct ibv_wc wcs[DEPTH];

	while (ibv_poll_cq(ibv_cq_ex_to_cq(cq), batch, wcs) > 0)
		;
}

static void drain_session(void)
{
	CHECK_OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	do
		ibv_wc_read_byte_len(cq);
	while (!ibv_next_poll(cq));
	ibv_end_poll(cq);
}

/* Completes what is posted, and polls it in each way in turn. */
static void complete(void)
{
	static unsigned turn;
	unsigned sub_cq = turn % ring.sub_cqs;
	unsigned count = puppet_complete_sends(&puppet, &ring, sub_cq) +
			 puppet_complete_recvs(&puppet, &ring, sub_cq, 0);

	if (turn % 3 == 0)
		TRACED(0, 0, count, drain_session());
	else
		TRACED(0, 0, count, drain_plain(turn % 3 == 1 ? 1 : DEPTH));
	turn++;
}

static void take_each_path(void)
{
	TRACED(1, 0, 0, send_list(1, 0, false));
	TRACED(1, 0, 0, send_list(1, 0, false));
	TRACED(1, 0, 0, send_list(1, IBV_SEND_INLINE, false));
	TRACED(0, 1, 0, recv_list(1, 1));
	TRACED(0, 1, 0, recv_list(1, 1));
	complete();
	TRACED(2, 0, 0, send_list(2, 0, true));
	TRACED(1, 0, 0, send_session(1, false));
	TRACED(2, 0, 0, send_session(2, false));
	TRACED(0, 0, 0, send_session(2, true));
	TRACED(0, 6, 0, recv_list(3, 2));
	complete();
	TRACED(LONGEST, 0, 0, send_list(LONGEST, 0, false));
	complete();
	TRACED(LONGEST, 0, 0, send_session(LONGEST, false));
	complete();
	TRACED(LONGEST, 0, 0, send_list(LONGEST, IBV_SEND_INLINE, false));
	if (ring.doorbell)
		TRACED(0, 0, 0, CHECK_OK(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0)));
	complete();
	TRACED(0, 0, 0, CHECK_OK(move_qp(qp, IBV_QPS_RESET)));
	puppet_qp_reset(&puppet);
	ready_qp(qp);
	TRACED(1, 0, 0, send_session(1, false));
	TRACED(0, 1, 0, recv_list(1, 1));
	TRACED(0, 0, 0, CHECK_OK(ibv_destroy_qp(qp)));
}

static struct ibv_cq_ex *create_cq(struct ibv_pd *pd, bool locked, bool in_dmabuf)
{
	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = DEPTH,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = locked ? 0 : IBV_CQ_INIT_ATTR_MASK_PD,
		.parent_domain = pd,
	};

	if (!in_dmabuf)
		return MUST(ibv_create_cq_ex(pd->context, &cq_attr));
	struct dmabuf buffer = make_dmabuf(DMABUF_SIZE);

	return MUST(try_dmabuf_cq(pd->context, DEPTH, buffer.fd, 0, DMABUF_SIZE, buffer.memory));
}

static void run_on_queue(struct ibv_pd *pd, bool locked, bool in_dmabuf, unsigned sub_cqs)
{
	cq = create_cq(pd, locked, in_dmabuf);
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, ibv_cq_ex_to_cq(cq), DEPTH, OPS_ALL);

	attr.cap.max_inline_data = max_inline;
	qp = make_qp(&attr);
	CHECK_OK(puppet_cq_attach(&ring, ibv_cq_ex_to_cq(cq), sub_cqs));
	CHECK_OK(puppet_qp_attach(&puppet, qp));
	printf("queue %x %x %x %p %x %p %x %p %x %p %p %lx %x\n", locked, puppet.sq.entry_size,
	       puppet.sq.max_batch, puppet.sq.ring, puppet.sq.depth * puppet.sq.entry_size,
	       puppet.rq.ring, puppet.rq.depth * puppet.rq.entry_size, ring.ring,
	       ring.depth * ring.entry_size * sub_cqs, puppet.sq.doorbell, puppet.rq.doorbell,
	       (uintptr_t)ring.doorbell, in_dmabuf);
	take_each_path();
	CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	struct ibv_context *context = open_device();
	struct ibv_parent_domain_init_attr attr = {
		.pd = MUST(ibv_alloc_pd(context)),
		.td = MUST(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 })),
	};
	struct ibv_pd *thread_domain = MUST(ibv_alloc_parent_domain(context, &attr));
	Dl_info provider;

	CHECK(dladdr(efadv_query_ah, &provider));
	printf("provider %p %p\n", provider.dli_fbase, efadv_query_ah);
	ah = make_ah(attr.pd);
	for (max_inline = 32; max_inline <= sizeof(payload); max_inline += 48) {
		run_on_queue(attr.pd, true, false, atoi(argv[1]));
		run_on_queue(thread_domain, false, false, atoi(argv[1]));
	}
#if RDMA_CORE_RELEASE >= 59
	max_inline = 32;
	run_on_queue(attr.pd, true, true, atoi(argv[1]));
#endif
	return 0;
}
