/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* How fast efa-sim's NIC is: two busy-polling processes, and the device between them. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

#include "harness.h"

enum { DEPTH = 1024, BATCH = 64, SMALL = 64, LARGE = 1 << 20 };

/* A message of this length asks for a reply. */
#define PING 8

struct endpoint {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
};

static volatile struct {
	uint32_t qp_num, rkey, ready;
	uint64_t address;
} *peer;

static struct endpoint self;
static double duration;

static void open_endpoint(void)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));

	self.cq = MUST(ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, self.cq, DEPTH, OPS_ALL);

	self.qp = make_qp(&attr);
	self.mr = make_mr(pd, LARGE, ACCESS_ALL);
	self.ah = make_ah(pd);
	for (int i = 0; i < DEPTH; i++)
		CHECK_OK(post_recv(self.qp, 0, sge_at(self.mr, 0, SMALL)));
}

/* Polls once, and replaces the receives that were used. Returns the number of completions. */
static int progress(bool answer)
{
	struct ibv_wc wc[BATCH];
	int polled = ibv_poll_cq(self.cq, BATCH, wc);

	CHECK(polled >= 0);
	for (int i = 0; i < polled; i++) {
		CHECK_EQ(wc[i].status, IBV_WC_SUCCESS);
		if (wc[i].opcode != IBV_WC_RECV)
			continue;
		CHECK_OK(post_recv(self.qp, 0, sge_at(self.mr, 0, SMALL)));
		if (answer && wc[i].byte_len == PING)
			CHECK_OK(post_send(self.qp, 0, sge_at(self.mr, 0, PING), self.ah, wc[i].src_qp));
	}
	return polled;
}

static _Noreturn void serve(void)
{
	CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	open_endpoint();
	peer->qp_num = self.qp->qp_num;
	peer->rkey = self.mr->rkey;
	peer->address = (uintptr_t)self.mr->addr;
	peer->ready = true;
	for (;;)
		progress(true);
}

static void post(enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(self.qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, peer->rkey, peer->address);
	else
		ibv_wr_rdma_write(qp, peer->rkey, peer->address);
	ibv_wr_set_sge(qp, self.mr->lkey, (uintptr_t)self.mr->addr, length);
	ibv_wr_set_ud_addr(qp, self.ah, peer->qp_num, TEST_QKEY);
	CHECK_OK(ibv_wr_complete(qp));
}

/* Requests a second, with up to `window` of them in flight. */
static double rate(enum ibv_wr_opcode opcode, uint32_t length, long window)
{
	long posted = 0, completions = 0, each = length == PING ? 2 : 1;
	double start = seconds_now();

	while (seconds_now() - start < duration) {
		for (; posted - completions / each < window; posted++)
			post(opcode, length);
		completions += progress(false);
	}
	while (completions < posted * each)
		completions += progress(false);
	return posted / (seconds_now() - start);
}

/* The share of a core that the device, this program's parent, takes while nothing is sent. */
static double idle_share(void)
{
	struct timespec before, after;
	clockid_t device;

	CHECK_OK(clock_getcpuclockid(getppid(), &device));
	usleep(300000);
	double start = seconds_now();

	CHECK_OK(clock_gettime(device, &before));
	usleep(duration * 1e6);
	CHECK_OK(clock_gettime(device, &after));
	return (after.tv_sec - before.tv_sec + (after.tv_nsec - before.tv_nsec) / 1e9) /
	       (seconds_now() - start);
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	duration = atof(argv[1]);
	peer = mmap(NULL, sizeof(*peer), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t server = fork();

	CHECK(server >= 0);
	if (!server)
		serve();
	open_endpoint();
	WAIT_UNTIL(peer->ready);
	printf("%f\n", rate(IBV_WR_RDMA_WRITE, LARGE, 16) * LARGE / 1e9);
	printf("%f\n", rate(IBV_WR_RDMA_READ, LARGE, 16) * LARGE / 1e9);
	printf("%f\n", rate(IBV_WR_SEND, SMALL, DEPTH / 2));
	printf("%f\n", 1e6 / rate(IBV_WR_SEND, PING, 1));
	CHECK_OK(kill(server, SIGSTOP));
	printf("%f\n", 100 * idle_share());
	return kill(server, SIGKILL);
}
