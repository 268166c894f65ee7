/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Posting to a rig, polling it, and playing its NIC. */
#include "rig.h"

struct ibv_qp_ex *rig_wr(struct rig *rig, uint64_t wr_id)
{
	rig->qpx->wr_id = wr_id;
	rig->qpx->wr_flags = IBV_SEND_SIGNALED;
	return rig->qpx;
}

void rig_wr_address(struct rig *rig)
{
	ibv_wr_set_ud_addr(rig->qpx, rig->ah, rig->peer, TEST_QKEY);
}

void rig_wr_sge(struct rig *rig, size_t offset, uint32_t length)
{
	ibv_wr_set_sge(rig->qpx, rig->mr->lkey, (uintptr_t)rig->memory + offset, length);
}

void rig_wr_send(struct rig *rig, uint64_t wr_id)
{
	ibv_wr_send(rig_wr(rig, wr_id));
	rig_wr_address(rig);
	rig_wr_sge(rig, 0, 8);
}

struct ibv_send_wr rig_send_wr(struct rig *rig, uint64_t wr_id, struct ibv_sge *sges, int count)
{
	return (struct ibv_send_wr){
		.wr_id = wr_id,
		.sg_list = sges,
		.num_sge = count,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { .ah = rig->ah, .remote_qpn = rig->peer, .remote_qkey = TEST_QKEY },
	};
}

static void build_in_session(struct ibv_qp_ex *qpx, const struct ibv_send_wr *wr)
{
	struct ibv_data_buf pieces[8];

	qpx->wr_id = wr->wr_id;
	qpx->wr_flags = wr->send_flags;
	if (wr->opcode == IBV_WR_SEND_WITH_IMM)
		ibv_wr_send_imm(qpx, wr->imm_data);
	else
		ibv_wr_send(qpx);
	ibv_wr_set_ud_addr(qpx, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
	if (!(wr->send_flags & IBV_SEND_INLINE)) {
		ibv_wr_set_sge_list(qpx, wr->num_sge, wr->sg_list);
		return;
	}
	CHECK((size_t)wr->num_sge <= ARRAY_SIZE(pieces));
	for (int i = 0; i < wr->num_sge; i++)
		pieces[i] = (struct ibv_data_buf){ (void *)wr->sg_list[i].addr, wr->sg_list[i].length };
	ibv_wr_set_inline_data_list(qpx, wr->num_sge, pieces);
}

int rig_post(struct rig *rig, struct ibv_send_wr *wr)
{
	if (!variant.extended) {
		struct ibv_send_wr *bad = NULL;
		int error = ibv_post_send(rig->qp, wr, &bad);

		CHECK_EQ(bad != NULL, error != 0);
		return error;
	}
	ibv_wr_start(rig->qpx);
	for (; wr; wr = wr->next)
		build_in_session(rig->qpx, wr);
	return ibv_wr_complete(rig->qpx);
}

int rig_send_batch(struct rig *rig, uint64_t first_wr_id, unsigned int count)
{
	struct ibv_sge sge = sge_at(rig->mr, 0, 8);
	struct ibv_send_wr wrs[count];

	for (unsigned int i = 0; i < count; i++) {
		wrs[i] = rig_send_wr(rig, first_wr_id + i, &sge, 1);
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
	}
	return rig_post(rig, wrs);
}

int rig_send(struct rig *rig, uint64_t wr_id)
{
	return rig_send_batch(rig, wr_id, 1);
}

int rig_recv(struct rig *rig, uint64_t wr_id)
{
	return post_recv(rig->qp, wr_id, sge_at(rig->mr, RIG_MR_BYTES / 2, 16384));
}

int start_poll(struct ibv_cq_ex *cqx)
{
	return ibv_start_poll(cqx, &(struct ibv_poll_cq_attr){ 0 });
}

struct ibv_wc read_wc(struct ibv_cq_ex *cqx)
{
	struct ibv_wc wc = {
		.wr_id = cqx->wr_id,
		.status = cqx->status,
		.opcode = ibv_wc_read_opcode(cqx),
		.vendor_err = ibv_wc_read_vendor_err(cqx),
		.byte_len = ibv_wc_read_byte_len(cqx),
		.qp_num = ibv_wc_read_qp_num(cqx),
		.wc_flags = ibv_wc_read_wc_flags(cqx),
	};

	if (wc.opcode & IBV_WC_RECV) {
		wc.src_qp = ibv_wc_read_src_qp(cqx);
		wc.slid = ibv_wc_read_slid(cqx);
		wc.sl = ibv_wc_read_sl(cqx);
		wc.dlid_path_bits = ibv_wc_read_dlid_path_bits(cqx);
	}
	if (wc.wc_flags & IBV_WC_WITH_IMM)
		wc.imm_data = ibv_wc_read_imm_data(cqx);
	return wc;
}

int rig_poll(struct rig *rig, struct ibv_wc *wc)
{
	if (!variant.extended) {
		/* A field that the provider forgets must not look right by luck. */
		memset(wc, 0xa5, sizeof(*wc));
		int polled = ibv_poll_cq(rig->cq, 1, wc);

		CHECK(polled <= 1 && polled != -ENOENT);
		return polled > 0 ? 0 : polled == 0 ? ENOENT : -polled;
	}
	int error = start_poll(rig->cqx);

	if (!error) {
		*wc = read_wc(rig->cqx);
		ibv_end_poll(rig->cqx);
	}
	return error;
}

struct ibv_wc rig_wait(struct rig *rig)
{
	struct ibv_wc wc;
	int error;

	/* When the case plays the NIC, an entry that is not there yet will never come. */
	WAIT_UNTIL((error = rig_poll(rig, &wc)) != ENOENT || rig->nic_cq.ring);
	CHECK_OK(error);
	return wc;
}

struct ibv_wc rig_expect(struct rig *rig, uint64_t wr_id)
{
	struct ibv_wc wc = rig_wait(rig);

	CHECK_EQ(wc.vendor_err, 0);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.wr_id, wr_id);
	return wc;
}

struct puppet_cqe nic_take_send(struct rig *rig)
{
	struct puppet_send send;

	CHECK(puppet_take_send(&rig->nic, &send));
	CHECK(send.phase_ok);
	return puppet_send_cqe(&rig->nic, &send);
}

struct puppet_cqe nic_take_recv(struct rig *rig)
{
	struct puppet_recv recv;

	CHECK(puppet_take_recv(&rig->nic, &recv));
	return puppet_recv_cqe(&rig->nic, &recv, 8);
}

void nic_write(struct rig *rig, struct puppet_cqe cqe)
{
	puppet_write_cqe(&rig->nic_cq, rig->nic_cq.sub_cqs - 1, &cqe);
}

void rig_completed_send(struct rig *rig, uint64_t wr_id)
{
	CHECK_OK(rig_send(rig, wr_id));
	nic_write(rig, nic_take_send(rig));
}

void rig_completed_recv(struct rig *rig, uint64_t wr_id)
{
	CHECK_OK(rig_recv(rig, wr_id));
	nic_write(rig, nic_take_recv(rig));
}

static void check_room(struct rig *rig, uint32_t room, int (*post)(struct rig *, uint64_t),
		       struct puppet_cqe (*take)(struct rig *))
{
	const uint64_t first_wr_id = 0xfedcba9876540000;
	struct puppet_cqe cqes[room + 1];

	for (uint32_t i = 0; i < room; i++) {
		CHECK_OK(post(rig, first_wr_id + i));
		cqes[i] = take(rig);
	}
	CHECK_EQ(post(rig, 0), ENOMEM);
	for (uint32_t i = room; i--;) {
		nic_write(rig, cqes[i]);
		rig_expect(rig, first_wr_id + i);
	}
	CHECK_POLL(rig, ENOENT);
}

void rig_check_send_room(struct rig *rig, uint32_t in_flight)
{
	check_room(rig, rig->cap.max_send_wr - in_flight, rig_send, nic_take_send);
}

void rig_check_recv_room(struct rig *rig, uint32_t in_flight)
{
	check_room(rig, rig->cap.max_recv_wr - in_flight, rig_recv, nic_take_recv);
}
