// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Preloaded to plant the faults that $PLANTED names in the data path of libefa-rs, and not in the stock provider's. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <infiniband/verbs.h>

/* The provider's own functions, which may differ from one QP to the next. */
static struct ibv_qp_ex real_qps[1 << 12];
static struct ibv_cq_ex real_cqs[1 << 12];
#define REAL_QP(qp) real_qps[(qp)->qp_base.handle]
#define REAL_CQ(cq) real_cqs[(cq)->handle]

/* With "in-stock" among them, the faults are in the stock provider instead. libefa-run --stock sets LIBEFA_DISABLE. */
static bool planted(const char *fault)
{
	const char *faults = getenv("PLANTED");

	return !getenv("LIBEFA_DISABLE") == !strstr(faults, "in-stock") && strstr(faults, fault);
}

/* True once in a whole comparison, whose workers come and go. */
static bool is_first(const char *fault)
{
	int mark = open(fault, O_CREAT | O_EXCL | O_WRONLY, 0600);

	return mark >= 0 && !close(mark);
}

/* The two buffers of one long send in twenty change places. */
static void swap_buffers(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	static unsigned sends;
	struct ibv_sge swapped[] = { list[count - 1], list[0] };
	bool is_hit = count == 2 && list[0].length > 1000 && ++sends % 20 == 10;

	REAL_QP(qp).wr_set_sge_list(qp, count, is_hit ? swapped : list);
}

static void crash(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	(void)qp, (void)rkey, (void)address;
	prctl(PR_SET_DUMPABLE, 0);
	abort();
}

static int dawdle(struct ibv_qp_ex *qp)
{
	usleep(100);
	return REAL_QP(qp).wr_complete(qp);
}

static void shorten_inline_data(struct ibv_qp_ex *qp, void *data, size_t length)
{
	REAL_QP(qp).wr_set_inline_data(qp, data, length - (length > 64));
}

/* The first thread to write through a QP is spared. Its mark lies in a member that is otherwise unused. */
static void confuse_threads(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 immediate)
{
	if (!REAL_QP(qp).wr_id)
		REAL_QP(qp).wr_id = gettid();
	REAL_QP(qp).wr_rdma_write_imm(qp, rkey, address, REAL_QP(qp).wr_id == (uint64_t)gettid() ? immediate : ~immediate);
}

static void lose_datagram(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t qkey)
{
	REAL_QP(qp).wr_set_ud_addr(qp, ah, number, qkey ^ is_first("lost-datagram"));
}

static int lose_send_completion(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	int error = REAL_CQ(cq).start_poll(cq, attr);

	if (error || cq->read_opcode(cq) != IBV_WC_SEND || !is_first("lost-completion"))
		return error;
	cq->end_poll(cq);
	return ENOENT;
}

/* The vendor_err stays right. */
static int change_status(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	int error = REAL_CQ(cq).start_poll(cq, attr);

	if (!error && cq->status && is_first("status"))
		cq->status = IBV_WC_FATAL_ERR;
	return error;
}

static enum ibv_wc_opcode change_opcode(struct ibv_cq_ex *cq)
{
	enum ibv_wc_opcode opcode = REAL_CQ(cq).read_opcode(cq);

	return opcode == IBV_WC_SEND ? IBV_WC_BIND_MW : opcode;
}

/* Widens the moment at which the kernel has freed a QP's number, and the provider has yet to forget it. */
int ibv_cmd_destroy_qp(struct ibv_qp *qp);
int ibv_cmd_destroy_qp(struct ibv_qp *qp)
{
	int error = ((__typeof__(&ibv_cmd_destroy_qp))dlsym(RTLD_NEXT, "ibv_cmd_destroy_qp"))(qp);

	if (planted("late-forgetting") && gettid() % 2)
		usleep(100000);
	return error;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *plain)
{
	struct ibv_qp_ex *qp = ((__typeof__(&ibv_qp_to_qp_ex))dlsym(RTLD_NEXT, "ibv_qp_to_qp_ex"))(plain);
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain->send_cq;

	REAL_QP(qp) = *qp;
	REAL_QP(qp).wr_id = 0;
	REAL_CQ(cq) = *cq;
	if (planted("swapped-buffers"))
		qp->wr_set_sge_list = swap_buffers;
	if (planted("crash"))
		qp->wr_rdma_write = crash;
	if (planted("slow"))
		qp->wr_complete = dawdle;
	if (planted("inline-data"))
		qp->wr_set_inline_data = shorten_inline_data;
	if (planted("threads"))
		qp->wr_rdma_write_imm = confuse_threads;
	if (planted("lost-datagram") && plain->qp_type == IBV_QPT_UD)
		qp->wr_set_ud_addr = lose_datagram;
	if (planted("lost-completion") && plain->qp_type == IBV_QPT_UD)
		cq->start_poll = lose_send_completion;
	if (planted("status"))
		cq->start_poll = change_status;
	if (planted("opcode"))
		cq->read_opcode = change_opcode;
	return qp;
}
