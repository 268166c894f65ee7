/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "harness.h"

#include <inttypes.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <time.h>

/* Long enough for a loaded machine. EFA_TEST_PATIENCE overrides it. */
#define PATIENCE_SECONDS 20

void fail_at(const char *file, int line, const char *format, ...)
{
	va_list arguments;

	fflush(stdout);
	fprintf(stderr, "%s:%d: ", basename(file), line);
	va_start(arguments, format);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fputc('\n', stderr);
	_exit(EXIT_CHECK_FAILED);
}

void check_at(const char *file, int line, const char *text, bool holds)
{
	if (!holds)
		fail_at(file, line, "not true: %s", text);
}

void check_eq_at(const char *file, int line, const char *text, int64_t got, int64_t expected)
{
	if (got != expected)
		fail_at(file, line,
			"%s is %" PRId64 " (%#" PRIx64 "), expected %" PRId64 " (%#" PRIx64 ")", text,
			got, got, expected, expected);
}

void check_null_at(const char *file, int line, const char *text, const void *got, int error)
{
	if (got)
		fail_at(file, line, "%s succeeded, expected errno %d", text, error);
	if (errno != error)
		fail_at(file, line, "%s set errno %d (%m), expected %d", text, errno, error);
}

void *must_at(const char *file, int line, const char *text, void *got)
{
	if (!got)
		fail_at(file, line, "%s is NULL, errno %d (%m)", text, errno);
	return got;
}

bool on_stock(void)
{
	return !strcmp(MUST(getenv("EFA_TEST_PROVIDER_KIND")), "stock");
}

void check_provider(void)
{
	const char *expected = MUST(getenv("EFA_TEST_PROVIDER"));
	FILE *maps = MUST(fopen("/proc/self/maps", "r"));
	bool found = false;
	char *line = NULL;
	size_t size = 0;

	while (getline(&line, &size, maps) > 0) {
		char *path = strchr(line, '/');

		if (!path)
			continue;
		path[strcspn(path, "\n")] = '\0';
		if (!strcmp(path, expected))
			found = true;
		else if (strstr(path, "/libefa.so") || strstr(path, "/libefa-rdmav"))
			FAIL("%s is mapped, expected only %s", path, expected);
	}
	free(line);
	fclose(maps);
	if (!found)
		FAIL("%s is not mapped", expected);
}

struct ibv_context *open_device_at(int index)
{
	int count;
	struct ibv_device **devices = MUST(ibv_get_device_list(&count));

	check_provider();
	CHECK(index < count);
	struct ibv_context *context = MUST(ibv_open_device(devices[index]));

	ibv_free_device_list(devices);
	return context;
}

struct ibv_context *open_device(void)
{
	return open_device_at(0);
}

struct ibv_mr *make_mr(struct ibv_pd *pd, size_t length, unsigned int access)
{
	void *memory;

	CHECK_OK(posix_memalign(&memory, sysconf(_SC_PAGESIZE), length));
	memset(memory, 0, length);
	return MUST(ibv_reg_mr(pd, memory, length, access));
}

void free_mr(struct ibv_mr *mr)
{
	void *memory = mr->addr;

	CHECK_OK(ibv_dereg_mr(mr));
	free(memory);
}

struct ibv_sge sge_at(const struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

struct ibv_cq_ex *make_cq(struct ibv_context *context, int depth)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = depth, .wc_flags = IBV_WC_STANDARD_FLAGS };

	return MUST(ibv_create_cq_ex(context, &attr));
}

struct ibv_ah *make_ah(struct ibv_pd *pd)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(pd->context, 1, 0, &attr.grh.dgid));
	return MUST(ibv_create_ah(pd, &attr));
}

struct ibv_qp_init_attr_ex qp_attr(struct ibv_pd *pd, struct ibv_cq *cq, uint32_t depth,
				   uint64_t send_ops)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 2,
			 .max_recv_sge = 2, .max_inline_data = 32 },
		.qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = send_ops,
	};
}

struct ibv_qp *try_qp(struct ibv_qp_init_attr_ex *attr)
{
	struct efadv_qp_init_attr efa_attr = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };

	if (attr->qp_type != IBV_QPT_DRIVER)
		return ibv_create_qp_ex(attr->pd->context, attr);
	return efadv_create_qp_ex(attr->pd->context, attr, &efa_attr, sizeof(efa_attr));
}

struct ibv_qp *make_qp(struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_qp *qp = MUST(try_qp(attr));

	ready_qp(qp);
	return qp;
}

int move_qp(struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = TEST_QKEY };
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	if (state == IBV_QPS_RTS && qp->state == IBV_QPS_RTR)
		mask |= IBV_QP_SQ_PSN;
	return ibv_modify_qp(qp, &attr, mask);
}

void ready_qp(struct ibv_qp *qp)
{
	CHECK_OK(move_qp(qp, IBV_QPS_INIT));
	CHECK_OK(move_qp(qp, IBV_QPS_RTR));
	CHECK_OK(move_qp(qp, IBV_QPS_RTS));
}

int post_recv(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge)
{
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;

	return ibv_post_recv(qp, &wr, &bad);
}

int post_send(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge, struct ibv_ah *ah,
	      uint32_t qp_num)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = wr_id,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { .ah = ah, .remote_qpn = qp_num, .remote_qkey = TEST_QKEY },
	};

	return ibv_post_send(qp, &wr, &bad);
}

struct ibv_wc wait_wc(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int polled;

	WAIT_UNTIL((polled = ibv_poll_cq(cq, 1, &wc)) != 0);
	CHECK_EQ(polled, 1);
	return wc;
}

void protect(const void *start, size_t length, int access)
{
	size_t in_page = (uintptr_t)start % sysconf(_SC_PAGESIZE);

	CHECK_OK(mprotect((char *)start - in_page, in_page + length, access));
}

double seconds_now(void)
{
	struct timespec now;

	CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec + now.tv_nsec / 1e9;
}

void pause_at(const char *file, int line, const char *text, double since)
{
	const char *patience = getenv("EFA_TEST_PATIENCE");

	if (seconds_now() - since > (patience ? atof(patience) : PATIENCE_SECONDS))
		fail_at(file, line, "gave up waiting for %s", text);
	usleep(20);
}

static uint8_t pattern_byte(size_t index, unsigned int seed)
{
	return (uint32_t)((index + 1 + seed * 7919u) * 2654435761u) >> 24;
}

void fill_pattern(void *buffer, size_t length, unsigned int seed)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)buffer)[i] = pattern_byte(i, seed);
}

bool has_pattern(const void *buffer, size_t length, unsigned int seed)
{
	for (size_t i = 0; i < length; i++)
		if (((const uint8_t *)buffer)[i] != pattern_byte(i, seed))
			return false;
	return true;
}

bool all_bytes_are(const void *buffer, size_t length, uint8_t value)
{
	for (size_t i = 0; i < length; i++)
		if (((const uint8_t *)buffer)[i] != value)
			return false;
	return true;
}
