/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Records the shapes of QPs and of the work requests that are posted to them. */
#include "tally.h"

/* The session that this thread has open. */
static __thread struct {
	unsigned requests;
	const char *opcode; /* of the newest request */
} session;

static void tally_request(const char *call, const char *form, size_t buffers)
{
	tally("request", "%s, %s %zu", call, form, buffers);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	unsigned requests = 0;

	for (const struct ibv_send_wr *wr = first; wr; wr = wr->next, requests++) {
		const char *call = wr->opcode == IBV_WR_SEND		 ? "ibv_post_send" :
				   wr->opcode == IBV_WR_SEND_WITH_IMM ? "ibv_post_send with immediate data" :
									"ibv_post_send of another opcode";

		tally_request(call, wr->send_flags & IBV_SEND_INLINE ? "inline list of" : "list of", wr->num_sge);
	}
	tally("batch", "ibv_post_send of %s", batch_size(requests));
	return ORIGINAL(qp->context)->ops.post_send(qp, first, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	unsigned requests = 0;

	for (const struct ibv_recv_wr *wr = first; wr; wr = wr->next, requests++)
		tally_request("ibv_post_recv", "list of", wr->num_sge);
	tally("batch", "ibv_post_recv of %s", batch_size(requests));
	return ORIGINAL(qp->context)->ops.post_recv(qp, first, bad);
}

void record_posts(struct ibv_context *context)
{
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
}

/* Notes a request's opcode, and returns the provider's own functions. */
static struct ibv_qp_ex *begin(struct ibv_qp_ex *qp, const char *opcode)
{
	session.requests++;
	session.opcode = opcode;
	return ORIGINAL(qp);
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin(qp, "ibv_wr_send")->wr_send(qp);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm)
{
	begin(qp, "ibv_wr_send_imm")->wr_send_imm(qp, imm);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	begin(qp, "ibv_wr_rdma_read")->wr_rdma_read(qp, rkey, address);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	begin(qp, "ibv_wr_rdma_write")->wr_rdma_write(qp, rkey, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 imm)
{
	begin(qp, "ibv_wr_rdma_write_imm")->wr_rdma_write_imm(qp, rkey, address, imm);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
	tally("request", "%s, ibv_wr_set_sge", session.opcode);
	ORIGINAL(qp)->wr_set_sge(qp, lkey, address, length);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *data, size_t length)
{
	tally("request", "%s, ibv_wr_set_inline_data", session.opcode);
	ORIGINAL(qp)->wr_set_inline_data(qp, data, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	tally_request(session.opcode, "list of", count);
	ORIGINAL(qp)->wr_set_sge_list(qp, count, list);
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
	tally_request(session.opcode, "inline list of", count);
	ORIGINAL(qp)->wr_set_inline_data_list(qp, count, list);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	tally("batch", "ibv_wr_complete of %s", batch_size(session.requests));
	session.requests = 0;
	return ORIGINAL(qp)->wr_complete(qp);
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				  struct efadv_qp_init_attr *efa_attr, uint32_t inlen)
{
	struct ibv_qp *base = REAL(efadv_create_qp_ex)(context, attr, efa_attr, inlen);
	/* This is what ibv_qp_to_qp_ex() does, in whichever libibverbs the program has. */
	struct ibv_qp_ex *qp = (struct ibv_qp_ex *)base;

	if (!base)
		return NULL;
	tally("queue", "SRD QP, %u bytes inline, %s%s", attr->cap.max_inline_data,
	      attr->send_cq == attr->recv_cq ? "one CQ" : "two CQs",
	      efa_attr->flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV ? ", unsolicited writes" : "");
	if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
		keep_original(qp, sizeof(*qp));
		qp->wr_send = wr_send;
		qp->wr_send_imm = wr_send_imm;
		qp->wr_rdma_read = wr_rdma_read;
		qp->wr_rdma_write = wr_rdma_write;
		qp->wr_rdma_write_imm = wr_rdma_write_imm;
		qp->wr_set_sge = wr_set_sge;
		qp->wr_set_inline_data = wr_set_inline_data;
		qp->wr_set_sge_list = wr_set_sge_list;
		qp->wr_set_inline_data_list = wr_set_inline_data_list;
		qp->wr_complete = wr_complete;
	}
	return base;
}
