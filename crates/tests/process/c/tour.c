/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* `life.c` has the verbs that make and end objects. This adds queries, the data path and refusals. */
#include "tour.h"

#include <sys/resource.h>

#include "tap.h"

static struct rig rig;
static struct ibv_wc wc;

static int list_devices(void)
{
	ibv_free_device_list(MUST(ibv_get_device_list(NULL)));
	return 0;
}

static int efa_queries(void)
{
	struct efadv_device_attr device;
	struct efadv_sq_depth_attr sq = { .max_send_sge = 1 };
	struct efadv_rq_depth_attr rq = { .max_recv_sge = 1 };
	uint64_t count;

	CHECK(efadv_get_max_sq_depth(rig.context, &sq, sizeof(sq)) > 0);
	CHECK(efadv_get_max_rq_depth(rig.context, &rq, sizeof(rq)) > 0);
	CHECK(ibv_query_qp_data_in_order(rig.qp, IBV_WR_SEND, 0) >= 0);
	CHECK_OK(ibv_read_comp_cntr(rig.counter, &count));
	CHECK_OK(ibv_read_err_comp_cntr(rig.counter, &count));
	ah_number(rig.ah);
	return efadv_query_device(rig.context, &device, sizeof(device));
}

static int arm_cq(void)
{
	return ibv_req_notify_cq(rig.cq, 0);
}

static int post_sends(void)
{
	return rig_send_batch(&rig, 1, 2);
}

static int post_receive(void)
{
	return rig_recv(&rig, 3);
}

static int poll_successes(void)
{
	nic_write(&rig, nic_take_send(&rig));
	nic_write(&rig, nic_take_recv(&rig));
	rig_expect(&rig, 1);
	rig_expect(&rig, 3);
	CHECK_POLL(&rig, ENOENT);
	return 0;
}

static int poll_failures(void)
{
	struct puppet_cqe cqe = nic_take_send(&rig);

	cqe.status = 5;
	nic_write(&rig, cqe);
	cqe.qp_num++;
	nic_write(&rig, cqe);
	CHECK_OK(rig_poll(&rig, &wc));
	CHECK_EQ(wc.status, IBV_WC_LOC_PROT_ERR);
	CHECK_POLL(&rig, EINVAL);
	return 0;
}

static int refused_post(void)
{
	struct ibv_send_wr unsignalled = rig_send_wr(&rig, 1, NULL, 0);

	unsignalled.send_flags = 0;
	CHECK_EQ(rig_post(&rig, &unsignalled), EINVAL);
	return 0;
}

static int refused_qp(void)
{
	struct ibv_qp_init_attr_ex too_deep = qp_attr(rig.pd, rig.cq, 1 << 20, OPS_SEND);

	CHECK_NULL(try_qp(&too_deep), EINVAL);
	return 0;
}

static int refused_commands(void)
{
	CHECK_NULL(ibv_reg_mr(rig.pd, NULL, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK_EQ(move_qp(rig.qp, IBV_QPS_RTR), EINVAL);
	CHECK_EQ(ibv_destroy_cq(rig.cq), EBUSY);
	return 0;
}

static int have_no_memory(command_t *command)
{
	(void)command;
	return ENOMEM;
}

static int exhausted_kernel(void)
{
	struct ibv_qp_init_attr_ex qp = qp_attr(rig.pd, rig.cq, 8, OPS_SEND);
	__typeof__(tap.command) usual = tap.command;
	struct rlimit locked;

	/* A provider may look further into a limit that is finite. */
	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &locked));
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, locked.rlim_max }));
	tap.command = have_no_memory;
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 4096, 0), ENOMEM);
	CHECK_NULL(ibv_create_cq(rig.context, 8, NULL, NULL, 0), ENOMEM);
	CHECK_NULL(try_qp(&qp), ENOMEM);
	CHECK_NULL(ibv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }), ENOMEM);
	tap.command = usual;
	return setrlimit(RLIMIT_MEMLOCK, &locked);
}

#define STEP(function) { .name = #function, .run = function }

static const struct step first = STEP(list_devices), on_a_rig[] = {
	STEP(efa_queries), STEP(arm_cq), STEP(post_sends), STEP(post_receive), STEP(poll_successes),
	STEP(poll_failures), STEP(refused_post), STEP(refused_qp), STEP(refused_commands), STEP(exhausted_kernel),
};

void take_step(const struct step *step)
{
	int error = step->run();

	if (error)
		FAIL("%s gave errno %d", step->name, error);
}

void tour(void (*take)(const struct step *step))
{
	take(&first);
	prepare_life(setting("sub_cqs"));
	for (size_t i = 0; i < step_count; i++)
		take(&steps[i]);
	for (int kind = 0; kind < 4; kind++) {
		variant = (struct variant){ .thread_domain = kind & 1, .extended = kind & 2 };
		rig = RIG(.counted = IBV_QP_ATTACH_COMP_CNTR_OP_SEND);
		for (size_t i = 0; i < ARRAY_SIZE(on_a_rig); i++)
			take(&on_a_rig[i]);
		rig_close(&rig);
	}
}
