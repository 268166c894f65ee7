// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Sends each uverbs command as libibverbs builds it, and again with one thing changed at a time.
 * It prints a line for each answer and expects nothing: its output is compared between kernels.
 */
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <rdma/ib_user_ioctl_cmds.h>

#include "privilege.h"
#include "tap.h"

#define MAX_ATTRIBUTES 24
#define MAX_LENGTH 512
/* The same address under both kernels, with nothing mapped near it. */
#define MEMORY ((uint8_t *)0x2000000000)
#define MEMORY_BYTES 65536
#define BAD_POINTER 8
/* The attribute with the mask of a counter's operations, which the host's kernel headers may lack. */
#define ATTACHED_OPERATIONS 2

/* A command, with buffers of our own in place of the library's. */
struct command {
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[MAX_ATTRIBUTES];
	uint32_t buffers[MAX_ATTRIBUTES][MAX_LENGTH / 4];
};

struct operation {
	const char *name;
	/* Makes what the command needs, and calls catch_command(0) just before the verb that sends it. */
	void (*call)(void);
	/* Whether the reply is the same on any kernel, and so is printed. */
	bool print_reply;
	/* A word of flags, each of whose bits is tried. */
	struct {
		bool exists;
		uint16_t attribute, word;
	} flags;
};

static struct rig rig;
static int dmabuf_fd;
static const struct operation *operation;
/* How many commands to let through before one is caught, or -1 when none is to be. */
static int to_let_through = -1;
/* The change to make, and how many have been passed on the way to it. */
static int wanted_change, changes_passed;
static char change_name[64];
/* Which attributes the kernel wrote to when nothing was changed. */
static bool is_output[MAX_ATTRIBUTES];

/* Names one possible change, and says whether it is the one to make. */
__attribute__((format(printf, 1, 2))) static bool choose(const char *format, ...)
{
	va_list arguments;

	if (changes_passed++ != wanted_change)
		return false;
	va_start(arguments, format);
	vsnprintf(change_name, sizeof(change_name), format, arguments);
	va_end(arguments);
	return true;
}

static void set_count(struct command *command, uint16_t count)
{
	command->header.num_attrs = count;
	command->header.length = sizeof(command->header) + count * sizeof(command->attributes[0]);
}

/* An input of up to 8 bytes travels in the attribute itself. */
static void set_input(struct ib_uverbs_attr *attribute, const uint32_t *buffer, uint16_t length)
{
	attribute->len = length;
	attribute->data = length > 8 ? (uintptr_t)buffer : buffer[0] | (uint64_t)buffer[1] << 32;
}

static void change_input(struct ib_uverbs_attr *attribute, uint32_t *buffer, bool is_command_number)
{
	uint16_t id = attribute->attr_id, length = attribute->len;

	for (unsigned int word = 0; word < (length + 3u) / 4; word++) {
		const uint32_t was = buffer[word];
		bool is_flags = operation->flags.exists && operation->flags.attribute == id &&
				operation->flags.word == word;

		/* Changing the command's number slightly would send another command. */
		if (!is_command_number && choose("attribute %#x word %u is zero", id, word))
			buffer[word] = 0;
		if (!is_command_number && choose("attribute %#x word %u is one more", id, word))
			buffer[word] = was + 1;
		if (choose("attribute %#x word %u is all ones", id, word))
			buffer[word] = UINT32_MAX;
		for (int bit = is_flags ? 0 : 30; bit < (is_flags ? 32 : 31); bit++)
			if (choose("attribute %#x word %u has bit %d flipped", id, word, bit))
				buffer[word] = was ^ 1u << bit;
	}
	if (choose("attribute %#x has a tail that is not zero", id))
		((uint8_t *)buffer)[(length += 8) - 1] = 1;
	set_input(attribute, buffer, length);
}

static void change_attribute(struct command *command, int index)
{
	struct ib_uverbs_attr *attribute = &command->attributes[index];
	uint16_t id = attribute->attr_id, count = command->header.num_attrs;
	const int length = attribute->len;
	const int64_t handles[] = { 0, 1, 9999, -1, 1ll << 32 };
	const int steps[] = { -length, -1, -4, 1, 8 };
	bool is_write = !command->header.object_id && !command->header.method_id;

	if (length && !is_output[index])
		change_input(attribute, command->buffers[index], is_write && id == UVERBS_ATTR_WRITE_CMD);
	for (size_t i = 0; !length && i < ARRAY_SIZE(handles); i++)
		if (choose("attribute %#x is object %lld", id, (long long)handles[i]))
			attribute->data = handles[i];
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		if (length + steps[i] < 0 || !choose("attribute %#x has %+d bytes", id, steps[i]))
			continue;
		if (length && !is_output[index])
			set_input(attribute, command->buffers[index], length + steps[i]);
		attribute->len = length + steps[i];
	}
	if ((is_output[index] || length > 8) && choose("attribute %#x points nowhere", id))
		attribute->data = BAD_POINTER;
	if (choose("attribute %#x has an unknown flag", id))
		attribute->flags |= 1 << 15;
	if (choose("attribute %#x has its reserved field set", id))
		attribute->attr_data.reserved = 1;
	if (choose("attribute %#x comes twice", id)) {
		command->attributes[count] = *attribute;
		set_count(command, count + 1);
	}
	if (choose("attribute %#x is missing", id))
		*attribute = (struct ib_uverbs_attr){ .attr_id = 30 };
}

/* Makes the wanted change. Returns false if there are not that many. */
static bool change(struct command *command)
{
	uint16_t count = command->header.num_attrs;

	changes_passed = 0;
	choose("nothing is changed");
	if (choose("the header's length is wrong"))
		command->header.length++;
	if (choose("the header's reserved field is set"))
		command->header.reserved1 = 1;
	if (choose("the driver is another"))
		command->header.driver_id++;
	if (choose("an unknown attribute is mandatory")) {
		command->attributes[count] = (struct ib_uverbs_attr){ .attr_id = 30, .flags = UVERBS_ATTR_F_MANDATORY };
		set_count(command, count + 1);
	}
	if (choose("the driver gets an input that it does not know")) {
		command->attributes[count] = (struct ib_uverbs_attr){ .attr_id = UVERBS_ATTR_UHW_IN, .len = 8, .data = 1 };
		set_count(command, count + 1);
	}
	for (int index = 0; index < count && changes_passed <= wanted_change; index++)
		change_attribute(command, index);
	return changes_passed > wanted_change;
}

static void copy_command(struct command *command, const struct ib_uverbs_ioctl_hdr *given)
{
	CHECK(given->num_attrs < MAX_ATTRIBUTES);
	memset(command, 0, sizeof(*command));
	memcpy(command, given, given->length);
	for (int index = 0; index < given->num_attrs; index++) {
		struct ib_uverbs_attr *attribute = &command->attributes[index];
		uint32_t *buffer = command->buffers[index];

		CHECK(attribute->len + 8 <= MAX_LENGTH);
		if (is_output[index])
			attribute->data = (uintptr_t)memset(buffer, 0xa5, MAX_LENGTH);
		else
			memcpy(buffer, attribute->len > 8 ? (void *)(uintptr_t)attribute->data : &attribute->data,
			       attribute->len);
	}
}

static void print_reply(const struct command *command)
{
	const uint64_t guid = ibv_get_device_guid(rig.context->device);

	for (int index = 0; index < command->header.num_attrs; index++) {
		const struct ib_uverbs_attr *attribute = &command->attributes[index];

		printf("%s: attribute %#x is an output: %s\n", operation->name, attribute->attr_id,
		       is_output[index] ? "yes" : "no");
		for (int word = 0; operation->print_reply && is_output[index] && word * 4 < attribute->len; word++) {
			uint32_t value = command->buffers[index][word];

			/* Each run of efa-sim has addresses of its own. */
			if (!memcmp(&command->buffers[index][word & ~1], &guid, sizeof(guid)))
				value = word % 2;
			printf("%s: reply %#x word %d: %#x\n", operation->name, attribute->attr_id, word, value);
		}
	}
}

/* The library is always told that a caught command failed, so it never sees a garbled reply. */
static int on_command(command_t *given)
{
	static struct command command;

	if (to_let_through < 0 || to_let_through--)
		return tap_forward(given);
	if (wanted_change < 0) {
		CHECK_OK(tap_forward(given));
		for (int index = 0; index < given->num_attrs; index++)
			is_output[index] = given->attrs[index].flags & UVERBS_ATTR_F_VALID_OUTPUT;
	} else {
		copy_command(&command, given);
		if (!change(&command))
			exit(0);
		int error = tap_forward(&command.header);

		printf("%s: %s: %s\n", operation->name, change_name, error ? strerrorname_np(error) : "ok");
		if (!wanted_change)
			print_reply(&command);
	}
	return EDOM;
}

static void catch_command(int after)
{
	to_let_through = after;
	tap.command = on_command;
}

/* Defines an operation's call, whose last step is the verb that sends the command. */
#define CALL(name, preparation, verb) \
	static void name(void)        \
	{                             \
		preparation;          \
		catch_command(0);     \
		(void)!(verb);        \
	}

static struct ibv_qp *new_qp(enum ibv_qp_type type, enum ibv_qp_state state)
{
	struct ibv_qp_init_attr_ex attr = qp_attr(rig.pd, rig.cq, 16, OPS_SEND);

	attr.qp_type = type;
	struct ibv_qp *qp = MUST(try_qp(&attr));

	while (qp->state < state)
		CHECK_OK(move_qp(qp, qp->state + 1));
	return qp;
}

static struct ibv_comp_cntr *try_counter(void)
{
	struct efadv_comp_cntr_init_attr attr = {
		.flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM | EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM,
		.comp_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_VA, .ptr = MEMORY },
		.err_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF, .dmabuf.fd = dmabuf_fd },
	};

	return efadv_create_comp_cntr(rig.context, &(struct ibv_comp_cntr_init_attr){ 0 }, &attr, sizeof(attr));
}

static struct ibv_mr *try_mr(void)
{
	return ibv_reg_mr(rig.pd, MEMORY, 4096, IBV_ACCESS_LOCAL_WRITE);
}

/* Opening a device starts with a command that only asks whether the kernel takes ioctls. */
static void get_context(void)
{
	catch_command(1);
	ibv_open_device(rig.context->device);
}

CALL(query_device, struct ibv_device_attr_ex attr, ibv_query_device_ex(rig.context, NULL, &attr))
CALL(query_port, struct ibv_port_attr attr, ibv_query_port(rig.context, 1, &attr))
CALL(query_port_speed, uint64_t speed, ibv_query_port_speed(rig.context, 1, &speed))
CALL(query_gid, struct ibv_gid_entry entry, ibv_query_gid_ex(rig.context, 1, 0, &entry, 0))
CALL(query_gid_table, struct ibv_gid_entry entry, ibv_query_gid_table(rig.context, &entry, 1, 0))
CALL(alloc_pd, , ibv_alloc_pd(rig.context))
CALL(dealloc_pd, struct ibv_pd *pd = MUST(ibv_alloc_pd(rig.context)), ibv_dealloc_pd(pd))
CALL(create_ah, struct ibv_ah_attr own = { .is_global = 1 }; own.port_num = 1;
     CHECK_OK(ibv_query_gid(rig.context, 1, 0, &own.grh.dgid)), ibv_create_ah(rig.pd, &own))
CALL(destroy_ah, struct ibv_ah *ah = make_ah(rig.pd), ibv_destroy_ah(ah))
CALL(reg_mr, , try_mr())
CALL(reg_dmabuf_mr, , ibv_reg_dmabuf_mr(rig.pd, 4096, 4096, 0, dmabuf_fd, IBV_ACCESS_LOCAL_WRITE))
CALL(query_mr, struct efadv_mr_attr attr, efadv_query_mr(rig.mr, &attr, sizeof(attr)))
CALL(dereg_mr, struct ibv_mr *mr = MUST(try_mr()), ibv_dereg_mr(mr))
CALL(create_channel, , ibv_create_comp_channel(rig.context))
CALL(create_cq, , ibv_create_cq(rig.context, 16, NULL, rig.channel, 0))
CALL(create_dmabuf_cq, , try_dmabuf_cq(rig.context, 16, dmabuf_fd, 4096, 4096, NULL))
CALL(destroy_cq, struct ibv_cq_ex *cq = make_cq(rig.context, 16), ibv_destroy_cq(ibv_cq_ex_to_cq(cq)))
CALL(create_qp, struct ibv_qp_init_attr_ex attr = qp_attr(rig.pd, rig.cq, 16, OPS_SEND), try_qp(&attr))
CALL(query_qp, struct ibv_qp_attr attr; struct ibv_qp_init_attr init, ibv_query_qp(rig.qp, &attr, IBV_QP_STATE, &init))
CALL(ud_qp_to_init, struct ibv_qp *qp = new_qp(IBV_QPT_UD, IBV_QPS_RESET), move_qp(qp, IBV_QPS_INIT))
CALL(srd_qp_to_rts, struct ibv_qp *qp = new_qp(IBV_QPT_DRIVER, IBV_QPS_RTR), move_qp(qp, IBV_QPS_RTS))
CALL(destroy_qp, struct ibv_qp *qp = new_qp(IBV_QPT_UD, IBV_QPS_RESET), ibv_destroy_qp(qp))
CALL(query_counter_caps, struct ibv_comp_cntr_caps caps, ibv_query_comp_cntr_caps(rig.context, &caps))
CALL(create_counter, , try_counter())
CALL(modify_counter, , ibv_set_comp_cntr(rig.counter, 1))
CALL(attach_counter, struct ibv_qp *qp = new_qp(IBV_QPT_DRIVER, IBV_QPS_RESET),
     ibv_qp_attach_comp_cntr(qp, rig.counter, &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = 1 }))
CALL(destroy_counter, struct ibv_comp_cntr *counter = MUST(try_counter()), ibv_destroy_comp_cntr(counter))

#define OPERATION(function, ...) { .name = #function, .call = function, __VA_ARGS__ }
#define FLAGS_IN(attribute, word) .flags = { true, attribute, word }

static const struct operation operations[] = {
	OPERATION(get_context, .print_reply = true),
	OPERATION(query_device, .print_reply = true),
	OPERATION(query_port, .print_reply = true),
	OPERATION(query_port_speed, .print_reply = true),
	OPERATION(query_gid),
	OPERATION(query_gid_table),
	OPERATION(alloc_pd, .print_reply = true),
	OPERATION(dealloc_pd),
	OPERATION(create_ah, .print_reply = true),
	OPERATION(destroy_ah),
	OPERATION(reg_mr, .print_reply = true, FLAGS_IN(UVERBS_ATTR_CORE_IN, 9)),
	OPERATION(reg_dmabuf_mr, .print_reply = true, FLAGS_IN(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, 0)),
	OPERATION(query_mr, .print_reply = true),
	OPERATION(dereg_mr),
	OPERATION(create_channel),
	OPERATION(create_cq, FLAGS_IN(UVERBS_ATTR_UHW_IN, 2)),
	OPERATION(create_dmabuf_cq),
	OPERATION(destroy_cq, .print_reply = true),
	OPERATION(create_qp, FLAGS_IN(UVERBS_ATTR_UHW_IN, 4)),
	OPERATION(query_qp, .print_reply = true, FLAGS_IN(UVERBS_ATTR_CORE_IN, 3)),
	OPERATION(ud_qp_to_init, FLAGS_IN(UVERBS_ATTR_CORE_IN, 17)),
	OPERATION(srd_qp_to_rts, FLAGS_IN(UVERBS_ATTR_CORE_IN, 17)),
	OPERATION(destroy_qp, .print_reply = true),
	OPERATION(query_counter_caps, .print_reply = true),
	OPERATION(create_counter),
	OPERATION(modify_counter),
	OPERATION(attach_counter, FLAGS_IN(ATTACHED_OPERATIONS, 0)),
	OPERATION(destroy_counter),
};

/* on_command() ends the process once every change has been made. */
_Noreturn static void try_every_change(void)
{
	rig = RIG(.with_channel = true, .counted = IBV_QP_ATTACH_COMP_CNTR_OP_SEND, .mr_bytes = 4096);
	/* A changed descriptor number must not name another open file. */
	dmabuf_fd = dup2(make_dmabuf(MEMORY_BYTES).fd, 500);
	drop_privileges();
	CHECK(mmap(MEMORY, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
		   -1, 0) == MEMORY);
	for (wanted_change = -1;; wanted_change++) {
		operation->call();
		CHECK_EQ(to_let_through, -1);
	}
}

CASE(every_command)
{
	/* A process for each operation, since what succeeds is never destroyed. */
	for (operation = operations; operation < operations + ARRAY_SIZE(operations); operation++) {
		int status;

		if (!fork())
			try_every_change();
		if (wait(&status) < 0 || status)
			FAIL("%s ended with status %#x", operation->name, status);
	}
}
