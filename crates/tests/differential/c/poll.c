// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Polling, through both interfaces. */
#include <inttypes.h>

#include "world.h"

enum { MAX_BATCH = 128 };

static int any_batch(void)
{
	return between(1, world.endurance ? MAX_BATCH : 1 << below(7));
}

/* Returns what a poll must give for an entry. Any other result means that the generator has lost track. */
static int outcome(const struct entry *entry)
{
	return !entry ? ENOENT : entry->qp ? 0 : EINVAL;
}

static void poll_plain(struct cq *cq)
{
	int room = RARELY(50, -below(2), any_batch()), expected = 0, error = 0;
	struct ibv_wc wcs[MAX_BATCH + 1];

	memset(wcs, 0xa5, sizeof(wcs));
	int polled = STATUS(ibv_poll_cq(cq->verbs, room, wcs));

	/* The record includes the fields that do not apply, and the element after the last completion. */
	for (int i = 0; i <= polled; i++)
		note_bytes("wc", &wcs[i], sizeof(wcs[i]));
	while (expected < room && !(error = outcome(device_consume(cq))))
		expected++;
	CHECK_EQ(polled, expected ?: error == EINVAL ? -EINVAL : 0);
}

/* A field, or -1 if the CQ has no reader for it. */
#define READ(field) (cq->read_##field ? (int64_t)ibv_wc_read_##field(cq) : -1)

static void read_fields(struct ibv_cq_ex *cq, bool is_send)
{
	struct efadv_cq *efa = efadv_cq_from_ibv_cq_ex(cq);
	int64_t fields[] = {
		cq->wr_id,	cq->status,	READ(opcode),	READ(vendor_err),
		READ(wc_flags), READ(byte_len), READ(imm_data), READ(qp_num),
		READ(src_qp),	READ(slid),	READ(sl),	READ(dlid_path_bits),
		efa->wc_is_unsolicited ? efadv_wc_is_unsolicited(efa) : -1,
	};
	union ibv_gid gid = { 0 };

	note_bytes("fields", fields, sizeof(fields));
	if (is_send || !efa->wc_read_sgid)
		return;
	TALLY_IF(!STATUS(efadv_wc_read_sgid(efa, &gid)), "source GIDs read");
	note_bytes("GID", &gid, sizeof(gid));
}

/* Does something that an application or the device may do while a poll session is open. */
static void interrupt_session(struct cq *cq)
{
	struct qp *qp = any_qp();

	if (!qp)
		return;
	TALLY_IF(qp->send.cq == cq, "interruptions of a poll session");
	switch (below(5)) {
	case 0:
		return post_sends(qp);
	case 1:
		return post_session(qp);
	case 2:
		return post_recvs(qp);
	case 3:
		return step_notify();
	default:
		return device_complete(one_in(2) ? &qp->send : &qp->recv);
	}
}

/* Checks a step's outcome and reads its completion, if there is one. */
static int after_step(struct cq *cq, int error, bool *is_send)
{
	const struct entry *entry = device_consume(cq);

	CHECK_EQ(error, outcome(entry));
	if (!error)
		read_fields(cq->ex, *is_send = entry->is_send);
	return error;
}

static void poll_session(struct cq *cq)
{
	struct ibv_poll_cq_attr attr = { .comp_mask = STRAY_BIT(100, 32) };
	int error = STATUS(ibv_start_poll(cq->ex, &attr));
	bool is_send = false;

	if (attr.comp_mask)
		return;
	if (after_step(cq, error, &is_send)) {
		/* Avoided: C rings the doorbell if a session that began with EINVAL is ended. */
		if (error == ENOENT && one_in(4))
			CALL(ibv_end_poll(cq->ex));
		return;
	}
	cq->in_session = true;
	/* Avoided: C crashes on ibv_next_poll after ENOENT. */
	for (int left = any_batch() - 1; left && error != ENOENT; left--) {
		if (one_in(40))
			interrupt_session(cq);
		error = after_step(cq, STATUS(ibv_next_poll(cq->ex)), &is_send);
	}
	CALL(ibv_end_poll(cq->ex));
	cq->in_session = false;
	TALLY_IF(error == ENOENT, "poll sessions that drained their CQ");
	TALLY_IF(error == EINVAL, "poll sessions that ended on a stale completion");
	if (!error && one_in(4))
		read_fields(cq->ex, is_send);
}

void poll_any_way(struct cq *cq)
{
	(cq->ex && !one_in(3) ? poll_session : poll_plain)(cq);
}
