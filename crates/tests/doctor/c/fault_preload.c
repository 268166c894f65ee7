// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Preloaded before efa-sim, to cause the fault that $PRELOAD_FAULT names: those that no device causes. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#undef ibv_get_device_list
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static bool wanted(const char *fault)
{
	const char *chosen = getenv("PRELOAD_FAULT");

	return chosen && !strcmp(chosen, fault);
}

static void crash(void)
{
	prctl(PR_SET_DUMPABLE, 0);
	signal(SIGSEGV, SIG_DFL);
	raise(SIGSEGV);
}

/* Every device node but $SPARED_NODE fails to open. */
int open64(const char *path, int flags, ...)
{
	const char *spared = getenv("SPARED_NODE");
	int error = wanted("no-node") ? ENOENT : wanted("node-mode") ? EACCES :
		    wanted("node-cgroup") ? EPERM : 0;

	if (error && strstr(path, "/dev/infiniband/") == path && !(spared && !strcmp(path, spared))) {
		errno = error;
		return -1;
	}
	return NEXT(open64)(path, flags, 0600);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	if (wanted("crash-on-load"))
		crash();
	return NEXT(ibv_get_device_list)(count);
}

/* Only the first self-test makes this call. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (wanted("crash"))
		crash();
	if (wanted("exit"))
		_exit(0);
	while (wanted("hang"))
		pause();
	return NEXT(ibv_create_qp)(pd, attr);
}

/* The device gets other pages than the program, as after a fork without copy-on-fork. */
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	size_t page = sysconf(_SC_PAGESIZE);
	char *other;

	if (wanted("crash-on-register"))
		crash();
	while (wanted("hang-on-register"))
		pause();
	if (!wanted("other-pages"))
		return NEXT(ibv_reg_mr)(pd, address, length, access);
	if (posix_memalign((void **)&other, page, length + page))
		abort();
	other += (uintptr_t)address % page;
	return NEXT(ibv_reg_mr_iova)(pd, other, length, (uintptr_t)address, access);
}

/* The NICs of one simulated cluster are all alike, so this makes one look like an older part. */
int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t size)
{
	const uint32_t rdma_write = 1 << 3; /* Older headers have no name for it. */
	int error = NEXT(efadv_query_device)(context, attr, size);

	if (!error && wanted("no-rdma-write"))
		attr->device_caps &= ~rdma_write;
	return error;
}

static struct ibv_context_ops real;

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int count = real.poll_cq(cq, room, wc);

	if (count == 1 && wc->opcode == IBV_WC_RECV) {
		wc->wr_id ^= (uint64_t)wanted("wrong-id") << 63;
		wc->byte_len += wanted("wrong-length");
		wc->src_qp += wanted("wrong-sender");
		wc->imm_data ^= wanted("wrong-immediate");
	}
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return wanted("no-event") ? 0 : real.req_notify_cq(cq, solicited_only);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device)(device);

	if (context) {
		real = context->ops;
		context->ops.poll_cq = poll_cq;
		context->ops.req_notify_cq = req_notify_cq;
	}
	return context;
}
