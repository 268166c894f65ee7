// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The efadv functions take the size of their struct. These cases pass older, newer and truncated sizes. */
#include <sys/mman.h>

#include "rig.h"

static struct rig rig;

/* Each of these calls one function with a struct of `inlen` bytes, and returns the errno. */

static int query_device(void *attr, uint32_t inlen)
{
	return efadv_query_device(rig.context, attr, inlen);
}

static int query_ah(void *attr, uint32_t inlen)
{
	return efadv_query_ah(rig.ah, attr, inlen);
}

static int query_mr(void *attr, uint32_t inlen)
{
	return efadv_query_mr(rig.mr, attr, inlen);
}

static int query_cq(void *attr, uint32_t inlen)
{
	return efadv_query_cq(rig.cq, attr, inlen);
}

static int query_sq(void *attr, uint32_t inlen)
{
	uint64_t other[16];

	return efadv_query_qp_wqs(rig.qp, attr, (void *)other, inlen);
}

static int query_rq(void *attr, uint32_t inlen)
{
	uint64_t other[16];

	return efadv_query_qp_wqs(rig.qp, (void *)other, attr, inlen);
}

static int sq_depth(void *attr, uint32_t inlen)
{
	int depth = efadv_get_max_sq_depth(rig.context, attr, inlen);

	return depth < 0 ? -depth : 0;
}

static int rq_depth(void *attr, uint32_t inlen)
{
	/* The C provider divides by this field. */
	if (on_stock() && inlen > offsetof(struct efadv_rq_depth_attr, max_recv_sge))
		((uint8_t *)attr)[offsetof(struct efadv_rq_depth_attr, max_recv_sge)] = 1;
	int depth = efadv_get_max_rq_depth(rig.context, attr, inlen);

	return depth < 0 ? -depth : 0;
}

static int create_cq(void *attr, uint32_t inlen)
{
	struct ibv_cq_ex *cq =
		efadv_create_cq(rig.context, &(struct ibv_cq_init_attr_ex){ .cqe = 8 }, attr, inlen);

	return cq ? ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) : errno;
}

static int create_qp(void *attr, uint32_t inlen)
{
	struct ibv_qp_init_attr_ex verbs_attr = rig_qp_attr(&rig, 8);
	struct ibv_qp *qp = efadv_create_qp_ex(rig.context, &verbs_attr, attr, inlen);

	return qp ? ibv_destroy_qp(qp) : errno;
}

#if RDMA_CORE_RELEASE >= 65
static int create_counter(void *attr, uint32_t inlen)
{
	struct ibv_comp_cntr *counter =
		efadv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }, attr, inlen);

	return counter ? ibv_destroy_comp_cntr(counter) : errno;
}
#endif

/* Says what the function does with bytes past the end of the struct that it knows. */
enum tail { ZEROED, LEFT_ALONE, IGNORED, MUST_BE_ZERO };

static const struct call {
	const char *name;
	int (*run)(void *attr, uint32_t inlen);
	uint32_t too_short, least; /* where the last field that is required starts, and where it ends */
	uint32_t oldest_size, size;
	enum tail tail;
} calls[] = {
#define CALL(function, ...) { #function, function, __VA_ARGS__ }
	CALL(query_device, 22, 24, 24, 32, ZEROED),	CALL(query_ah, 8, 10, 16, 16, ZEROED),
	CALL(query_mr, 14, 16, 16, 16, ZEROED),		CALL(query_cq, 20, 24, 24, 32, LEFT_ALONE),
	CALL(query_sq, 32, 36, 40, 40, LEFT_ALONE),	CALL(query_rq, 32, 36, 40, 40, LEFT_ALONE),
	CALL(sq_depth, 20, 24, 24, 24, IGNORED),	CALL(rq_depth, 8, 12, 16, 16, IGNORED),
	CALL(create_cq, 8, 16, 16, 56, MUST_BE_ZERO),	CALL(create_qp, 8, 12, 16, 24, MUST_BE_ZERO),
#if RDMA_CORE_RELEASE >= 65
	CALL(create_counter, 48, 80, 80, 80, MUST_BE_ZERO),
#endif
};

#define FOR_EACH_CALL(call)                                                      \
	for (const struct call *call = calls;                                    \
	     call < calls + ARRAY_SIZE(calls) && fprintf(stderr, "%s\n", call->name); call++)

static bool is_query(const struct call *call)
{
	return call->tail == ZEROED || call->tail == LEFT_ALONE;
}

/* Returns `length` zeroed bytes that are followed by an inaccessible page. */
static uint8_t *before_guard(size_t length)
{
	static uint8_t *guard;
	size_t page = sysconf(_SC_PAGESIZE);

	if (!guard) {
		guard = make_dmabuf(2 * page).memory + page;
		protect(guard, page, PROT_NONE);
	}
	return memset(guard - length, 0, length);
}

CASE(every_published_size_is_accepted)
{
	rig = rig_start(8);
	FOR_EACH_CALL(call) {
		uint64_t full[16] = { 0 };
		uint8_t *old = before_guard(call->oldest_size);

		CHECK_OK(call->run(full, call->size));
		if (is_query(call))
			memset(old, 0xff, call->oldest_size);
		CHECK_OK(call->run(old, call->oldest_size));
		CHECK(!memcmp(old, full, call->oldest_size));
	}
	rig_close(&rig);
}

CASE(a_struct_without_a_required_field_is_einval)
{
	rig = rig_start(8);
	FOR_EACH_CALL(call) {
		uint64_t attr[16] = { 0 };

		for (uint32_t inlen = 0; inlen <= call->too_short; inlen++)
			CHECK_EQ(call->run(attr, inlen), EINVAL);
		CHECK(all_bytes_are(attr, sizeof(attr), 0));
	}
}

CASE(a_struct_from_a_later_release)
{
	enum { EXTRA = 16 };

	rig = rig_start(8);
	FOR_EACH_CALL(call) {
		uint32_t inlen = call->size + EXTRA;

		CHECK_OK(call->run(before_guard(inlen), inlen));
		for (uint32_t set = call->size; set < inlen; set++) {
			uint8_t *attr = before_guard(inlen);

			attr[set] = 1;
			CHECK_EQ(call->run(attr, inlen), call->tail == MUST_BE_ZERO ? EINVAL : 0);
			CHECK_EQ(attr[set], call->tail != ZEROED);
		}
	}
}

CASE(fields_past_an_old_size_are_not_read)
{
	struct efadv_cq_init_attr cq_attr = { .flags = UINT64_MAX, .ext_mem_dmabuf.fd = -1 };
	struct efadv_qp_init_attr qp_attr = { .wr_flags = UINT64_MAX };

	rig = rig_start(8);
	CHECK_OK(create_cq(&cq_attr, 16));
	CHECK_OK(create_qp(&qp_attr, 16));
}

static void try_inlen(const struct call *call, uint32_t inlen)
{
	enum { BEFORE = 64 };
	const uint8_t fill = is_query(call) ? 0xa5 : 0;
	uint8_t *start = memset(before_guard(BEFORE + inlen), fill, BEFORE + inlen), *attr = start + BEFORE;
	uint64_t whole[16] = { 0 };
	int error = call->run(attr, inlen);

	/* The C provider accepts a size that ends inside a field, and must get far enough to overrun it. */
	if (on_stock())
		return;
	if (error != (inlen < call->least ? EINVAL : 0))
		FAIL("inlen %u gave %d", inlen, error);
	if (error || !is_query(call)) {
		CHECK(all_bytes_are(start, BEFORE + inlen, fill));
	} else {
		CHECK_OK(call->run(whole, call->size));
		CHECK(all_bytes_are(start, BEFORE, fill) && !memcmp(attr, whole, call->least));
	}
	if (call->tail == MUST_BE_ZERO && inlen > call->size) {
		attr[inlen - 1] = 1;
		CHECK_EQ(call->run(attr, inlen), EINVAL);
	}
}

CASE(no_byte_past_inlen_is_touched, "stock=SIGSEGV")
{
	rig = rig_start(8);
	trigger_fault();
	FOR_EACH_CALL(call)
		for (uint32_t inlen = 0; inlen <= call->size + 17; inlen++)
			try_inlen(call, inlen);
	rig_close(&rig);
}
