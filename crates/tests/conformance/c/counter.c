// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Completion counters. */
#include "spy.h"

#if RDMA_CORE_RELEASE < 65
CASE(this_release_cannot_carry_them)
{
	struct ibv_context *context = open_device();
	struct efadv_comp_cntr_init_attr efa_attr = { 0 };
	uint64_t attr[4] = { 0 };

	CHECK(!(efa_caps(context) & EFADV_DEVICE_ATTR_CAPS_COMP_CNTR));
	CHECK_NULL(efadv_create_comp_cntr(context, (void *)attr, &efa_attr, sizeof(efa_attr)),
		   EOPNOTSUPP);
}
#else

#define OP(name) IBV_QP_ATTACH_COMP_CNTR_OP_##name
#define BOTH_EXTERNAL \
	(EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM | EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM)

static struct ibv_comp_cntr *try_counter(struct ibv_context *context)
{
	return ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 });
}

static struct ibv_comp_cntr *try_efa_counter(struct ibv_context *context,
					     struct efadv_comp_cntr_init_attr efa_attr)
{
	return efadv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }, &efa_attr,
				      sizeof(efa_attr));
}

#define TRY_EFA_COUNTER(context, ...) \
	try_efa_counter(context, (struct efadv_comp_cntr_init_attr){ __VA_ARGS__ })

static int attach(struct ibv_qp *qp, struct ibv_comp_cntr *counter, uint32_t ops)
{
	return ibv_qp_attach_comp_cntr(qp, counter,
				       &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = ops });
}

static uint64_t completions(struct ibv_comp_cntr *counter)
{
	uint64_t value = UINT64_MAX;

	CHECK_OK(ibv_read_comp_cntr(counter, &value));
	return value;
}

static uint64_t errors(struct ibv_comp_cntr *counter)
{
	uint64_t value = UINT64_MAX;

	CHECK_OK(ibv_read_err_comp_cntr(counter, &value));
	return value;
}

CASE(caps, "max_counters=6 max_counter_value=0x123456789a")
{
	struct ibv_comp_cntr_caps caps;

	CHECK_OK(ibv_query_comp_cntr_caps(open_device(), &caps));
	CHECK_EQ(caps.max_counters, 6);
	CHECK_EQ(caps.max_value, 0x123456789a);
	CHECK_EQ(caps.supported_qp_attach_ops, 0x3f);
}

CASE(the_device_runs_out, "max_counters=2")
{
	struct ibv_context *context = open_device();
	struct ibv_comp_cntr *first = MUST(try_counter(context));

	CHECK(first->context == context);
	MUST(TRY_EFA_COUNTER(context, 0));
	CHECK_NULL(try_counter(context), ENOMEM);
	CHECK_OK(ibv_destroy_comp_cntr(first));
	MUST(try_counter(context));
}

CASE(set_and_increment_each_value, "max_counter_value=0xffffffffff")
{
	struct ibv_comp_cntr *counter = MUST(try_counter(open_device()));

	CHECK(completions(counter) == 0 && errors(counter) == 0);
	CHECK_OK(ibv_set_comp_cntr(counter, 0x100000010));
	CHECK_OK(ibv_set_err_comp_cntr(counter, 0x200000020));
	CHECK_OK(ibv_inc_comp_cntr(counter, 0x100000001));
	CHECK_OK(ibv_inc_err_comp_cntr(counter, 2));
	WAIT_UNTIL(completions(counter) == 0x200000011 && errors(counter) == 0x200000022);
	CHECK_OK(ibv_set_comp_cntr(counter, 0xffffffffff));
	CHECK_OK(ibv_inc_comp_cntr(counter, 1));
	CHECK_OK(ibv_set_err_comp_cntr(counter, 3));
	WAIT_UNTIL(completions(counter) == 0 && errors(counter) == 3);
	CHECK_OK(ibv_destroy_comp_cntr(counter));
}

CASE(only_the_device_writes_the_value, "fault=counter-lag:time=1h")
{
	struct ibv_comp_cntr *counter = MUST(try_counter(open_device()));

	CHECK_OK(ibv_set_comp_cntr(counter, 1));
	CHECK_OK(ibv_inc_comp_cntr(counter, 2));
	CHECK_OK(ibv_set_err_comp_cntr(counter, 4));
	CHECK_OK(ibv_inc_err_comp_cntr(counter, 8));
	CHECK(completions(counter) == 0 && errors(counter) == 0);
}

enum place { IN_PROVIDER, AT_ADDRESS, IN_DMABUF, IN_UNMAPPED_DMABUF, PLACES };

/* Describes word `index` of `buffer`. Fields that must be ignored hold rubbish. */
static struct efadv_memory_location locate(enum place place, struct dmabuf buffer, size_t index)
{
	bool by_fd = place >= IN_DMABUF;

	return (struct efadv_memory_location){
		.type = by_fd ? EFADV_MEMORY_LOCATION_DMABUF : EFADV_MEMORY_LOCATION_VA,
		.ptr = place == IN_UNMAPPED_DMABUF ? NULL : buffer.memory + 8 * index,
		.dmabuf = { .offset = by_fd ? 8 * index : 1, .fd = by_fd ? buffer.fd : -1 },
	};
}

static void check_value(struct ibv_comp_cntr *counter, int (*read)(struct ibv_comp_cntr *, uint64_t *),
			enum place place, volatile uint64_t *word, uint64_t expected)
{
	uint64_t value = 5;

	if (place == IN_UNMAPPED_DMABUF) {
		CHECK_EQ(read(counter, &value), EOPNOTSUPP);
		CHECK_EQ(value, 5);
	} else {
		WAIT_UNTIL(!read(counter, &value) && value == expected);
	}
	WAIT_UNTIL(*word == (place == IN_PROVIDER ? 0 : expected));
}

CASE(each_value_in_each_kind_of_memory)
{
	struct ibv_context *context = open_device();

	for (int round = 0; round < PLACES * PLACES; round++) {
		enum place comp_place = round % PLACES, err_place = round / PLACES;
		struct dmabuf comp = make_dmabuf(65536), err = make_dmabuf(65536);
		struct ibv_comp_cntr *counter = MUST(TRY_EFA_COUNTER(context,
			.flags = (comp_place ? EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM : 0) |
				 (err_place ? EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM : 0),
			.comp_cntr_ext_mem = locate(comp_place, comp, 3),
			.err_cntr_ext_mem = locate(err_place, err, 1001)));

		CHECK_OK(ibv_set_comp_cntr(counter, 100 + round));
		CHECK_OK(ibv_inc_err_comp_cntr(counter, 200 + round));
		check_value(counter, ibv_read_comp_cntr, comp_place, (uint64_t *)comp.memory + 3, 100 + round);
		check_value(counter, ibv_read_err_comp_cntr, err_place, (uint64_t *)err.memory + 1001,
			    200 + round);
		CHECK_OK(ibv_destroy_comp_cntr(counter));
	}
}

CASE(reads_are_plain_loads, PASSIVE)
{
	static uint64_t words[2];
	struct ibv_comp_cntr *counter = MUST(TRY_EFA_COUNTER(open_device(), .flags = BOTH_EXTERNAL,
		.comp_cntr_ext_mem.ptr = (uint8_t *)&words[0], .err_cntr_ext_mem.ptr = (uint8_t *)&words[1]));
	unsigned long before = commands_made;

	/* The case stores these values itself, so a read that asked the kernel would not find them. */
	words[0] = 0x1122334455667788;
	words[1] = 0x99aabbccddeeff00;
	CHECK_EQ(completions(counter), 0x1122334455667788);
	CHECK_EQ(errors(counter), 0x99aabbccddeeff00);
	CHECK_EQ(commands_made, before);
	CHECK_OK(ibv_destroy_comp_cntr(counter));
	CHECK_EQ(commands_made, before + 1);
}

CASE(bad_attributes, "max_counters=1")
{
	struct ibv_comp_cntr_init_attr bad[] = {
		{ .comp_mask = 1 }, { .flags = 1 }, { .type = IBV_COMP_CNTR_TYPE_BYTES }, { .type = 2 },
	};
	struct efadv_comp_cntr_init_attr none = { 0 };
	struct ibv_context *context = open_device();
	static uint64_t words[2];

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		CHECK_NULL(ibv_create_comp_cntr(context, &bad[i]), EOPNOTSUPP);
		CHECK_NULL(efadv_create_comp_cntr(context, &bad[i], &none, sizeof(none)), EOPNOTSUPP);
	}
	CHECK_NULL(TRY_EFA_COUNTER(context, .comp_mask = 1), EOPNOTSUPP);
	CHECK_NULL(TRY_EFA_COUNTER(context, .flags = 4), EOPNOTSUPP);
	CHECK_NULL(TRY_EFA_COUNTER(context, .comp_cntr_ext_mem.type = 2), EOPNOTSUPP);
	CHECK_NULL(TRY_EFA_COUNTER(context, .err_cntr_ext_mem.type = 2), EOPNOTSUPP);
	CHECK_NULL(TRY_EFA_COUNTER(context, .flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
				   .comp_cntr_ext_mem.ptr = (uint8_t *)words + 4), EINVAL);
	CHECK_NULL(TRY_EFA_COUNTER(context, .flags = EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM,
				   .err_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF,
							 .dmabuf.fd = -1 }), EBADF);
	MUST(try_counter(context));
}

CASE(a_misaligned_view_of_a_dmabuf_is_not_read, "stock=wrong")
{
	struct ibv_context *context = open_device();
	struct dmabuf buffer = make_dmabuf(4096);
	struct ibv_comp_cntr *counter =
		MUST(TRY_EFA_COUNTER(context, .flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
				     .comp_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF,
							    .ptr = buffer.memory + 4,
							    .dmabuf.fd = buffer.fd }));
	uint64_t value;

	trigger_fault();
	CHECK_EQ(ibv_read_comp_cntr(counter, &value), EOPNOTSUPP);
}

CASE(attach_and_destroy_rules)
{
	struct rig rig = rig_open();
	struct ibv_comp_cntr *first = MUST(try_counter(rig.context));
	struct ibv_comp_cntr *second = MUST(try_counter(rig.context));

	rig_create_qp(&rig, rig_qp_attr(&rig, 8), NULL);
	CHECK_EQ(attach(rig.qp, first, 0), EINVAL);
	CHECK_OK(attach(rig.qp, first, OP(SEND)));
	CHECK_EQ(attach(rig.qp, second, OP(SEND) | OP(RECV)), EBUSY);
	CHECK_OK(move_qp(rig.qp, IBV_QPS_INIT));
	CHECK_OK(attach(rig.qp, first, OP(RECV)));
	CHECK_OK(move_qp(rig.qp, IBV_QPS_RTR));
	CHECK_EQ(attach(rig.qp, second, OP(RDMA_READ)), EINVAL);
	CHECK_OK(ibv_destroy_comp_cntr(second));

	CHECK_EQ(ibv_destroy_comp_cntr(first), EBUSY);
	CHECK_OK(ibv_set_comp_cntr(first, 7));
	WAIT_UNTIL(completions(first) == 7);
	rig_destroy_qp(&rig);
	CHECK_OK(ibv_destroy_comp_cntr(first));
	rig_close(&rig);
}

/* A rig whose QP has one counter for each of the six operations. */
static struct rig start_counted(struct ibv_comp_cntr *counters[6])
{
	struct rig rig = rig_open();

	rig_create_qp(&rig, rig_qp_attr(&rig, 16), NULL);
	for (int bit = 0; bit < 6; bit++) {
		counters[bit] = MUST(try_counter(rig.context));
		CHECK_OK(attach(rig.qp, counters[bit], 1 << bit));
	}
	ready_qp(rig.qp);
	return rig;
}

static void post_rdma(struct rig *from, struct rig *to, bool is_read, size_t offset, uint32_t length)
{
	ibv_wr_start(rig_wr(from, 1));
	(is_read ? ibv_wr_rdma_read : ibv_wr_rdma_write)(from->qpx, to->mr->rkey,
							 (uintptr_t)to->memory + offset);
	rig_wr_address(from);
	rig_wr_sge(from, 0, length);
	CHECK_OK(ibv_wr_complete(from->qpx));
}

CASE(each_operation_is_counted_at_its_end, "shape=id64,id16-split")
{
	const uint64_t at_a[] = { 1, 0, 2, 0, 3, 0 }, at_b[] = { 0, 1, 0, 2, 0, 3 };
	struct ibv_comp_cntr *of_a[6], *of_b[6];
	struct rig a = start_counted(of_a), b = start_counted(of_b);

	a.peer = b.qp->qp_num;
	CHECK_OK(rig_recv(&b, 1));
	CHECK_OK(rig_send(&a, 1));
	for (int i = 0; i < 5; i++)
		post_rdma(&a, &b, i < 2, 0, 64);
	/* Counted requests still complete in the CQ. */
	for (int i = 0; i < 6; i++)
		rig_expect(&a, 1);
	post_rdma(&a, &b, false, RIG_MR_BYTES, 64);
	CHECK_EQ(rig_wait(&a).status, IBV_WC_REM_ACCESS_ERR);

	for (int bit = 0; bit < 6; bit++) {
		WAIT_UNTIL(completions(of_a[bit]) == at_a[bit] && completions(of_b[bit]) == at_b[bit]);
		WAIT_UNTIL(errors(of_a[bit]) == (1 << bit == OP(RDMA_WRITE)));
		CHECK_EQ(errors(of_b[bit]), 0);
	}
}

CASE(data_that_the_count_covers_is_visible)
{
	struct ibv_comp_cntr *counters[6];
	struct rig a = rig_start(8), b = start_counted(counters);

	a.peer = b.qp->qp_num;
	for (unsigned int round = 1; round <= 20; round++) {
		fill_pattern(a.memory, 16384, round);
		post_rdma(&a, &b, false, 0, 16384);
		WAIT_UNTIL(completions(counters[5]) == round);
		CHECK(!memcmp(b.memory, a.memory, 16384));
		rig_expect(&a, 1);
	}
}

CASE(a_kernel_without_them_gives_eopnotsupp, "counters=false stock=wrong")
{
	struct ibv_context *context = open_device();
	struct ibv_comp_cntr_caps caps;

	trigger_fault();
	CHECK_NULL(try_counter(context), EOPNOTSUPP);
	CHECK_NULL(TRY_EFA_COUNTER(context, 0), EOPNOTSUPP);
	CHECK_EQ(ibv_query_comp_cntr_caps(context, &caps), EOPNOTSUPP);
}
#endif
