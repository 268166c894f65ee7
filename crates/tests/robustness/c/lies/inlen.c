// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Every `inlen` from 0 to past each struct's end, with the struct ending at an inaccessible page. */
#include <sys/mman.h>

#include "lies.h"

enum { PAST_THE_END = 17, PATTERN = 0xa5 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_ah *ah;

static int query_device(void *attr, uint32_t inlen)
{
	return efadv_query_device(context, attr, inlen);
}

static int query_ah(void *attr, uint32_t inlen)
{
	return efadv_query_ah(ah, attr, inlen);
}

static int query_mr(void *attr, uint32_t inlen)
{
	return efadv_query_mr(mr, attr, inlen);
}

static int query_cq(void *attr, uint32_t inlen)
{
	return efadv_query_cq(cq, attr, inlen);
}

static int query_sq(void *attr, uint32_t inlen)
{
	return efadv_query_qp_wqs(qp, attr, (struct efadv_wq_attr[2]){ 0 }, inlen);
}

static int query_rq(void *attr, uint32_t inlen)
{
	return efadv_query_qp_wqs(qp, (struct efadv_wq_attr[2]){ 0 }, attr, inlen);
}

static int sq_depth(void *attr, uint32_t inlen)
{
	int depth = efadv_get_max_sq_depth(context, attr, inlen);

	return depth < 0 ? -depth : 0;
}

static int rq_depth(void *attr, uint32_t inlen)
{
	int depth = efadv_get_max_rq_depth(context, attr, inlen);

	return depth < 0 ? -depth : 0;
}

static int create_cq(void *attr, uint32_t inlen)
{
	struct ibv_cq_ex *made =
		efadv_create_cq(context, &(struct ibv_cq_init_attr_ex){ .cqe = 1 }, attr, inlen);

	return made ? ibv_destroy_cq(ibv_cq_ex_to_cq(made)) : errno;
}

static int create_qp(void *attr, uint32_t inlen)
{
	struct ibv_qp_init_attr_ex verbs_attr = qp_attr(pd, cq, 1, OPS_SEND);
	struct ibv_qp *made = efadv_create_qp_ex(context, &verbs_attr, attr, inlen);

	return made ? ibv_destroy_qp(made) : errno;
}

static int create_counter(void *attr, uint32_t inlen)
{
	struct ibv_comp_cntr *made =
		efadv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }, attr, inlen);

	return made ? ibv_destroy_comp_cntr(made) : errno;
}

enum use { WRITES, READS, READS_TAIL };

#define SUBJECT(function, use, type, last_needed)                            \
	{ #function, function, use, sizeof(struct type),                     \
	  offsetof(struct type, last_needed) + sizeof((struct type){ 0 }.last_needed) }

static const struct subject {
	const char *name;
	int (*call)(void *attr, uint32_t inlen);
	enum use use;
	uint32_t size, least;
} subjects[] = {
	SUBJECT(query_device, WRITES, efadv_device_attr, inline_buf_size_ex),
	SUBJECT(query_ah, WRITES, efadv_ah_attr, ahn),
	SUBJECT(query_mr, WRITES, efadv_mr_attr, rdma_recv_ic_id),
	SUBJECT(query_cq, WRITES, efadv_cq_attr, num_entries),
	SUBJECT(query_sq, WRITES, efadv_wq_attr, max_batch),
	SUBJECT(query_rq, WRITES, efadv_wq_attr, max_batch),
	SUBJECT(sq_depth, READS, efadv_sq_depth_attr, max_inline_data),
	SUBJECT(rq_depth, READS, efadv_rq_depth_attr, max_recv_sge),
	SUBJECT(create_cq, READS_TAIL, efadv_cq_init_attr, wc_flags),
	SUBJECT(create_qp, READS_TAIL, efadv_qp_init_attr, driver_qp_type),
	SUBJECT(create_counter, READS_TAIL, efadv_comp_cntr_init_attr, err_cntr_ext_mem),
};

static void try_inlen(const struct subject *subject, uint8_t *page, uint32_t inlen)
{
	uint8_t *attr = page + getpagesize() - inlen, fill = subject->use == WRITES ? PATTERN : 0;
	int expected = inlen < subject->least ? EINVAL : 0;
	uint64_t whole[16] = { 0 };

	memset(page, fill, getpagesize());
	int error = subject->call(attr, inlen);

	if (error != expected)
		FAIL("%s with inlen %u gave %d, expected %d", subject->name, inlen, error, expected);
	CHECK(all_bytes_are(page, attr - page, fill));
	if (error || subject->use != WRITES) {
		CHECK(all_bytes_are(attr, inlen, fill));
	} else {
		CHECK_OK(subject->call(whole, subject->size));
		CHECK(!memcmp(attr, whole, subject->least));
	}
	if (subject->use == READS_TAIL && inlen > subject->size) {
		attr[inlen - 1] = 1;
		CHECK_EQ(subject->call(attr, inlen), EINVAL);
	}
}

void try_every_inlen(void)
{
	uint8_t *page = mmap(NULL, 2 * getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	long tried = 0;

	CHECK_OK(mprotect(page, getpagesize(), PROT_READ | PROT_WRITE));
	context = open_device();
	pd = MUST(ibv_alloc_pd(context));
	cq = ibv_cq_ex_to_cq(make_cq(context, 1));
	mr = make_mr(pd, 1, 0);
	ah = make_ah(pd);
	struct ibv_qp_init_attr_ex attr = qp_attr(pd, cq, 1, OPS_SEND);

	qp = make_qp(&attr);
	for (size_t i = 0; i < ARRAY_SIZE(subjects); i++)
		for (uint32_t inlen = 0; inlen <= subjects[i].size + PAST_THE_END; inlen++, tried++)
			try_inlen(&subjects[i], page, inlen);
	printf("%ld values of inlen\n", tried);
	CHECK_OK(ibv_destroy_qp(qp));
	CHECK_OK(ibv_destroy_ah(ah));
	free_mr(mr);
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK_OK(ibv_dealloc_pd(pd));
	CHECK_OK(ibv_close_device(context));
}
