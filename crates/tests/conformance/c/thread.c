// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Sessions and destruction across threads, with each interleaving forced. */
#include <sys/mman.h>

#include "doorbell.h"
#include "spy.h"

static void expect_id_2(void *rig)
{
	rig_expect(rig, 2);
}

static void send_id_2(void *rig)
{
	CHECK_OK(rig_send(rig, 2));
}

static void check_session_excludes_pollers(struct rig *rig)
{
	struct task poller;

	rig_add_qp(rig, rig_qp_attr(rig, 8), NULL);
	rig_completed_send(rig, 1);
	rig_completed_send(rig, 2);
	CHECK_OK(start_poll(rig->cqx));
	task_start(&poller, expect_id_2, rig);
	CHECK(!task_settle(&poller));
	ibv_end_poll(rig->cqx);
	task_finish(&poller);
}

CASE(a_poll_session_excludes_other_pollers, PASSIVE ID64_SHAPES "with_extended=false,true")
{
	struct rig rig = rig_open();

	variant.extended = setting("with_extended");
	check_session_excludes_pollers(&rig);
}

CASE(a_parent_domain_without_a_td_keeps_the_lock, PASSIVE)
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 8);

	attr.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD | IBV_CQ_INIT_ATTR_MASK_FLAGS;
	rig.pd = attr.parent_domain = MUST(try_parent_domain(rig.pd, NULL));
	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
	variant.extended = true;
	check_session_excludes_pollers(&rig);
}

CASE(cq_flags_without_their_mask_bit_keep_the_lock, PASSIVE "stock=wrong")
{
	struct rig rig = rig_open();
	struct ibv_cq_init_attr_ex attr = rig_cq_attr(&rig, 8);

	attr.flags = UINT32_MAX;
	rig_replace_cq(&rig, MUST(ibv_create_cq_ex(rig.context, &attr)));
	variant.extended = true;
	trigger_fault();
	check_session_excludes_pollers(&rig);
}

static void check_session_excludes_posters(struct rig rig)
{
	struct task poster;

	rig_add_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 1);
	task_start(&poster, send_id_2, &rig);
	CHECK(!task_settle(&poster));
	CHECK_OK(ibv_wr_complete(rig.qpx));
	task_finish(&poster);
	CHECK_EQ(puppet_complete_sends(&rig.nic, &rig.nic_cq, 0), 2);
	rig_expect(&rig, 1);
	rig_expect(&rig, 2);
}

CASE(a_send_session_excludes_other_posters, PASSIVE "shape=id64,id16 with_extended=false,true")
{
	/* A thread domain drops the lock only if the CQ is in it too. */
	variant = (struct variant){ .thread_domain = setting("with_extended"), .extended = setting("with_extended") };
	struct rig rig = rig_open();

	rig_replace_cq(&rig, make_cq(rig.context, 8));
	check_session_excludes_posters(rig);
}

CASE(a_qp_outside_the_thread_domain_of_its_cq_keeps_its_lock, PASSIVE "with_another_td=false,true")
{
	variant.thread_domain = true;
	struct rig rig = rig_open();
	struct ibv_td *another = MUST(ibv_alloc_td(rig.context, &(struct ibv_td_init_attr){ 0 }));

	rig.pd = setting("with_another_td") ? MUST(try_parent_domain(rig.base_pd, another)) : rig.base_pd;
	check_session_excludes_posters(rig);
}

static struct rig polled;
static struct task rival;

/* ibv_poll_cq holds the CQ's lock when it rings the doorbell. */
static void end_no_session(struct doorbell *doorbell, uint32_t value)
{
	/* The rival would inherit this handler's blocked SIGSEGV, so its own doorbell must not be watched. */
	forget_doorbell(doorbell);
	protect(doorbell->address, sizeof(value), PROT_READ | PROT_WRITE);
	ibv_end_poll(polled.cqx);
	task_start(&rival, expect_id_2, &polled);
	CHECK(!task_settle(&rival));
}

/* Some applications end a session that failed to start. */
CASE(ending_no_session_leaves_the_lock_to_its_holder, PASSIVE "stock=undefined")
{
	struct doorbell doorbell;

	polled = RIG(.with_channel = true);
	rig_completed_send(&polled, 1);
	rig_completed_send(&polled, 2);
	watch_doorbell(&doorbell, MUST(polled.nic_cq.doorbell), end_no_session);
	rig_expect(&polled, 1);
	task_finish(&rival);
}

static void close_sessions(void *argument)
{
	struct rig *rig = argument;

	CHECK_OK(ibv_wr_complete(rig->qpx));
	ibv_end_poll(rig->cqx);
}

CASE(another_thread_may_close_a_session, PASSIVE SHAPES)
{
	struct rig rig = rig_start(8);
	struct task closer;

	rig_completed_recv(&rig, 1);
	CHECK_OK(start_poll(rig.cqx));
	ibv_wr_start(rig.qpx);
	rig_wr_send(&rig, 2);
	/* Open sessions do not block the control path. */
	CHECK_OK(ibv_destroy_ah(make_ah(rig.pd)));
	task_start(&closer, close_sessions, &rig);
	task_finish(&closer);
	nic_write(&rig, nic_take_send(&rig));
	rig_expect(&rig, 2);
	rig_check_send_room(&rig, 0);
	rig_check_recv_room(&rig, 0);
}

struct successor {
	struct rig rig;
	struct task creator;
};

static void create_qp(void *argument)
{
	rig_add_qp(argument, rig_qp_attr(argument, 8), NULL);
}

static void create_successor(void *argument)
{
	struct successor *successor = argument;

	task_start(&successor->creator, create_qp, &successor->rig);
	task_settle(&successor->creator);
}

CASE(creating_a_qp_while_its_slot_is_being_vacated,
     PASSIVE "shape=id64,id16 max_qp=1 qp_number_reuse=true,false stock=wrong")
{
	struct rig rig = rig_start(8);
	struct successor successor = { .rig = rig };

	/* The kernel has freed the number, and the provider has yet to forget it. */
	after_next_command(create_successor, &successor);
	rig_destroy_qp(&rig);
	task_finish(&successor.creator);
	trigger_fault();
	rig_check_send_room(&successor.rig, 0);
	rig_check_recv_room(&successor.rig, 0);
}

static void destroy_qp(void *qp)
{
	CHECK_OK(ibv_destroy_qp(qp));
}

CASE(destroying_a_qp_while_poll_sessions_are_nested, PASSIVE "stock=spins")
{
	struct rig outer = rig_start(8), inner = outer;
	struct ibv_qp_init_attr_ex attr = rig_qp_attr(&outer, 8);
	struct task destroyer;

	inner.cq = NULL;
	rig_replace_cq(&inner, make_cq(inner.context, 8));
	rig_add_qp(&inner, rig_qp_attr(&inner, 8), NULL);
	attr.recv_cq = inner.cq;
	struct ibv_qp *on_both = make_qp(&attr);

	rig_completed_send(&outer, 1);
	rig_completed_send(&inner, 2);
	CHECK_OK(start_poll(outer.cqx));
	task_start(&destroyer, destroy_qp, on_both);
	task_settle(&destroyer);
	trigger_fault();
	CHECK_OK(start_poll(inner.cqx));
	CHECK(outer.cqx->wr_id == 1 && inner.cqx->wr_id == 2);
	ibv_end_poll(inner.cqx);
	ibv_end_poll(outer.cqx);
	task_finish(&destroyer);
}
