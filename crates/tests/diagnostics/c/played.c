/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Completions that the test writes itself, playing the device. */
#include "log.h"

static void complete_a_send(struct rig *rig, uint64_t wr_id, uint8_t status)
{
	CHECK_OK(rig_send(rig, wr_id));
	struct puppet_cqe cqe = nic_take_send(rig);

	cqe.status = status;
	nic_write(rig, cqe);
}

/* One poll session has a quick way for its later entries, which must not pass over a failure. */
CASE(every_status_in_a_session, "passive")
{
	static const char *const names[] = {
		[1] = "FLUSHED", "LOCAL_ERROR_QP_INTERNAL_ERROR", "LOCAL_ERROR_UNSUPPORTED_OP",
		"LOCAL_ERROR_INVALID_AH", "LOCAL_ERROR_INVALID_LKEY", "LOCAL_ERROR_BAD_LENGTH",
		"REMOTE_ERROR_BAD_ADDRESS", "REMOTE_ERROR_ABORT", "REMOTE_ERROR_BAD_DEST_QPN",
		"REMOTE_ERROR_RNR", "REMOTE_ERROR_BAD_LENGTH", "REMOTE_ERROR_BAD_STATUS",
		"LOCAL_ERROR_UNRESP_REMOTE", "REMOTE_ERROR_UNKNOWN_PEER", "LOCAL_ERROR_UNREACH_REMOTE",
		"UNKNOWN", "UNKNOWN", "REMOTE_ERROR_FEATURE_MISMATCH", "UNKNOWN",
	};
	struct rig rig = make_rig();
	struct ibv_cq_ex *cq = rig.cqx;

	for (unsigned int status = 1; status < ARRAY_SIZE(names); status++) {
		char expected[128];

		complete_a_send(&rig, 1, 0);
		complete_a_send(&rig, 2, status);
		CHECK_OK(start_poll(cq));
		QUIET();
		CHECK_OK(ibv_next_poll(cq));
		CHECK_EQ(ibv_wc_read_vendor_err(cq), status);
		ibv_end_poll(cq);
		snprintf(expected, sizeof(expected), ": QP %u: send queue request 0x2 failed with status %u (%s): ",
			 rig.qp->qp_num, status, names[status]);
		if (log_level())
			CHECK(strlen(MUST(strstr(MUST(next_line()), expected))) > strlen(expected) + 20);
		QUIET();
	}
}

CASE(a_completion_of_a_destroyed_qp, "passive")
{
	struct rig rig = make_rig();
	uint32_t qp = rig.qp->qp_num;
	struct ibv_wc wc;
	struct rig other = rig;

	/* Before release 59, the entries of a CQ's last QP are not reported. */
	rig_add_qp(&other, rig_qp_attr(&rig, 8), NULL);
	complete_a_send(&rig, 1, 0);
	CHECK_OK(ibv_destroy_qp(rig.qp));
	CHECK_EQ(ibv_poll_cq(rig.cq, 1, &wc), -EINVAL);
	LOGGED("QP %u: dropped a stale completion: the QP was destroyed or reset, or has no such request in flight",
	       qp);
}

enum { STORM = 20000, LINES_A_WINDOW = 100, WINDOW_SECONDS = 5 };

static void fail_a_send(struct rig *rig)
{
	complete_a_send(rig, 1, 13);
	CHECK_EQ(wait_wc(rig->cq).vendor_err, 13);
}

static void refuse_a_send(struct rig *rig)
{
	struct ibv_send_wr *bad, unsignalled = { .opcode = IBV_WR_SEND, .wr.ud.ah = rig->ah };

	CHECK_EQ(ibv_post_send(rig->qp, &unsignalled, &bad), EINVAL);
}

/* Few lines are written, one kind does not crowd out another, and the rest are counted exactly. */
CASE(a_storm, "passive slow")
{
	struct rig rig = make_rig();
	unsigned int failures = 0, refusals = 0, suppressed = 0, notices = 0;
	double start = seconds_now();

	for (int i = 0; i < STORM; i++)
		fail_a_send(&rig);
	for (int i = 0; i < STORM; i++)
		refuse_a_send(&rig);
	/* Two on any but a badly overloaded machine. */
	unsigned int windows = (seconds_now() - start) / WINDOW_SECONDS + 2;

	sleep(WINDOW_SECONDS + 1);
	fail_a_send(&rig);
	refuse_a_send(&rig);
	for (const char *text; (text = next_line());) {
		if (strstr(text, "failed with status 13"))
			failures++;
		else if (strstr(text, "ibv_post_send on QP"))
			refusals++;
		else if (strstr(text, "similar messages were suppressed"))
			suppressed += atoi(strchr(text, ' '));
		else if (strstr(text, ": suppressing similar messages for up to 5 seconds"))
			notices++;
		else
			FAIL("unexpected in the log: %s", text);
	}
	CHECK(failures > LINES_A_WINDOW && failures <= windows * LINES_A_WINDOW + 1);
	CHECK(refusals > LINES_A_WINDOW && refusals <= windows * LINES_A_WINDOW + 1);
	CHECK(notices >= 2 && notices <= 2 * windows);
	CHECK_EQ(failures + refusals + suppressed, 2 * (STORM + 1));
}
