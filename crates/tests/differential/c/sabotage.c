// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Small faults put between the generator and the provider, each in one kind of observation. */
#include "world.h"

static struct verbs_context real;

static int with_wrong_qkey(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (wr)
		wr->wr.ud.remote_qkey ^= 1 << 20;
	return real.context.ops.post_send(qp, wr, bad);
}

/* The rings and the doorbell's last value end up right, so only the record of each store shows this fault. */
static int with_extra_doorbell(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct ibv_recv_wr *rest = wr ? wr->next : NULL;

	if (rest)
		wr->next = NULL;
	return real.context.ops.post_recv(qp, wr, bad) ?: real.context.ops.post_recv(qp, rest, bad);
}

static int with_wrong_error(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	int error = real.context.ops.post_send(qp, wr, bad);

	return error == ENOMEM ? EAGAIN : error;
}

static int with_cleared_field(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int polled = real.context.ops.poll_cq(cq, room, wc);

	if (polled > 0)
		wc->pkey_index = 0;
	return polled;
}

static struct ibv_cq_ex *with_wrong_vector(struct ibv_context *context,
					   struct ibv_cq_init_attr_ex *attr)
{
	attr->comp_vector /= 2;
	return real.create_cq_ex(context, attr);
}

static struct ibv_td *with_wrong_errno(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct ibv_td *td = real.alloc_td(context, attr);

	errno = EPERM;
	return td;
}

void sabotage(const char *name)
{
	struct verbs_context *verbs = verbs_get_ctx(world.context);

	real = *verbs;
	if (!strcmp(name, "ring"))
		verbs->context.ops.post_send = with_wrong_qkey;
	else if (!strcmp(name, "doorbell"))
		verbs->context.ops.post_recv = with_extra_doorbell;
	else if (!strcmp(name, "status"))
		verbs->context.ops.post_send = with_wrong_error;
	else if (!strcmp(name, "completion"))
		verbs->context.ops.poll_cq = with_cleared_field;
	else if (!strcmp(name, "command"))
		verbs->create_cq_ex = with_wrong_vector;
	else if (!strcmp(name, "errno"))
		verbs->alloc_td = with_wrong_errno;
	else
		FAIL("no sabotage is called %s", name);
}
