/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Records how many completions each poll finds, and which fields the program reads of each. */
#include "tally.h"

/* The extended poll that this thread has open. */
static __thread struct {
	unsigned found;
	bool has_completion;
	bool failed;
	enum ibv_wc_opcode opcode;
	char reads[SHAPE_BYTES];
} session;

static const char *kind_of(enum ibv_wc_opcode opcode)
{
	return opcode == IBV_WC_RECV_RDMA_WITH_IMM ? "write with immediate data" :
	       opcode & IBV_WC_RECV		   ? "receive" :
						     "send";
}

static int poll_cq(struct ibv_cq *cq, int entries, struct ibv_wc *wcs)
{
	int found = ORIGINAL(cq->context)->ops.poll_cq(cq, entries, wcs);

	tally("poll", "ibv_poll_cq finds %s", found > 0 ? batch_size(found) : "none");
	for (int i = 0; i < found; i++)
		tally("completion", "%s, by ibv_poll_cq", kind_of(wcs[i].opcode));
	return found;
}

void record_polls(struct ibv_context *context)
{
	context->ops.poll_cq = poll_cq;
}

static int enter_completion(struct ibv_cq_ex *cq, int error)
{
	session.has_completion = !error;
	session.reads[0] = '\0';
	if (!error) {
		session.found++;
		session.failed = cq->status != IBV_WC_SUCCESS;
		session.opcode = ORIGINAL(cq)->read_opcode(cq);
	}
	return error;
}

static void leave_completion(void)
{
	if (session.has_completion && session.failed)
		tally("completion", "failure");
	else if (session.has_completion)
		tally("completion", "%s:%s", kind_of(session.opcode), session.reads);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	int error = ORIGINAL(cq)->start_poll(cq, attr);

	session.found = 0;
	if (error)
		tally("poll", "ibv_start_poll finds none");
	return enter_completion(cq, error);
}

static int next_poll(struct ibv_cq_ex *cq)
{
	leave_completion();
	return enter_completion(cq, ORIGINAL(cq)->next_poll(cq));
}

static void end_poll(struct ibv_cq_ex *cq)
{
	leave_completion();
	tally("poll", "ibv_start_poll finds %s", batch_size(session.found));
	ORIGINAL(cq)->end_poll(cq);
}

#define FIELDS(X) X(opcode) X(vendor_err) X(byte_len) X(imm_data) X(qp_num) X(src_qp) X(wc_flags) X(slid)

#define DEFINE_READER(field)                                                                   \
	static __typeof__(ibv_wc_read_##field(NULL)) read_##field(struct ibv_cq_ex *cq) \
	{                                                                                      \
		append(session.reads, " " #field);                                             \
		return ORIGINAL(cq)->read_##field(cq);                                         \
	}
#define INSTALL_READER(field) cq->read_##field = read_##field;

FIELDS(DEFINE_READER)

static int read_sgid(struct efadv_cq *cq, union ibv_gid *sgid)
{
	append(session.reads, " sgid");
	return ORIGINAL(cq)->wc_read_sgid(cq, sgid);
}

static bool is_unsolicited(struct efadv_cq *cq)
{
	append(session.reads, " is_unsolicited");
	return ORIGINAL(cq)->wc_is_unsolicited(cq);
}

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
				  struct efadv_cq_init_attr *efa_attr, uint32_t inlen)
{
	struct ibv_cq_ex *cq = REAL(efadv_create_cq)(context, attr, efa_attr, inlen);

	if (!cq)
		return NULL;
	struct efadv_cq *efa_cq = REAL(efadv_cq_from_ibv_cq_ex)(cq);

	tally("queue", "extended CQ%s%s", efa_attr->wc_flags & EFADV_WC_EX_WITH_SGID ? ", with source GIDs" : "",
	      attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? ", in a parent domain" : "");
	keep_original(cq, sizeof(*cq));
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	FIELDS(INSTALL_READER)
	keep_original(efa_cq, sizeof(*efa_cq));
	efa_cq->wc_read_sgid = read_sgid;
	efa_cq->wc_is_unsolicited = is_unsolicited;
	return cq;
}
