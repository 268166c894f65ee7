// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Preloaded to plant the fault that $PLANTED names in the data path of libefa-rs, and not in the stock provider's. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <infiniband/verbs.h>

/* The provider's own functions, which may differ from one QP to the next. */
static struct {
	__typeof__(((struct ibv_qp_ex *)0)->wr_set_sge_list) set_sge_list;
	__typeof__(((struct ibv_qp_ex *)0)->wr_complete) complete;
} real[1 << 16];

static bool planted(const char *fault)
{
	/* libefa-run --stock sets the variable. */
	return !getenv("LIBEFA_DISABLE") && !strcmp(getenv("PLANTED"), fault);
}

/* The two buffers of one long send in twenty change places. */
static void swap_buffers(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	static unsigned sends;
	struct ibv_sge swapped[] = { list[count - 1], list[0] };
	bool is_hit = count == 2 && list[0].length > 1000 && ++sends % 20 == 10;

	real[qp->qp_base.qp_num].set_sge_list(qp, count, is_hit ? swapped : list);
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
	return real[qp->qp_base.qp_num].complete(qp);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *plain)
{
	struct ibv_qp_ex *qp = ((__typeof__(&ibv_qp_to_qp_ex))dlsym(RTLD_NEXT, "ibv_qp_to_qp_ex"))(plain);

	real[plain->qp_num].set_sge_list = qp->wr_set_sge_list;
	real[plain->qp_num].complete = qp->wr_complete;
	if (planted("swapped-buffers"))
		qp->wr_set_sge_list = swap_buffers;
	if (planted("crash"))
		qp->wr_rdma_write = crash;
	if (planted("slow"))
		qp->wr_complete = dawdle;
	return qp;
}
