// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Puts each kernel command and mapping in the transcript, byte for byte but for addresses. */
#include "mappings.h"
#include "tap.h"
#include "world.h"

static bool is_output(enum command_id command, uint16_t id)
{
	switch (command) {
	case CREATE_COUNTER:
		return false;
	case QUERY_MR:
		return id > 0x1000;
	case QUERY_COUNTER_CAPS:
		return true;
	case GET_CONTEXT:
		return id != DRIVER_IN;
	case QUERY_GID_TABLE:
		return id == 2 || id == 3;
	case QUERY_GID:
		return id == 3;
	case REG_DMABUF_MR:
		return id == 7 || id == 8;
	case CREATE_CQ:
		return id == 6 || id == DRIVER_OUT;
	case CREATE_QP:
		return id == 13 || id == 14 || id == DRIVER_OUT;
	case QUERY_PORT:
	case QUERY_PORT_SPEED:
	case DESTROY_CQ:
	case DESTROY_QP:
		return id == 1;
	default:
		return (command & WRITE(0)) && (id == CORE_OUT || id == DRIVER_OUT);
	}
}

/* Says where an input may hold an address in the libraries' own memory, which differs between runs. */
static const struct {
	enum command_id command;
	uint16_t attribute, offset;
} addresses[] = {
	{ CREATE_CQ, 2, 0 },		{ CREATE_QP, 7, 0 },		{ CREATE_COUNTER, 0x1000, 16 },
	{ CREATE_COUNTER, 0x1001, 16 }, { QUERY_DEVICE, CORE_IN, 0 },	{ ALLOC_PD, CORE_IN, 0 },
	{ CREATE_AH, CORE_IN, 0 },	{ CREATE_AH, CORE_IN, 8 },	{ REG_MR, CORE_IN, 0 },
	{ QUERY_QP, CORE_IN, 0 },	{ CREATE_CHANNEL, CORE_IN, 0 },
};

static void note_input(enum command_id command, attribute_t *attribute)
{
	/* An object's handle has a `len` of 0, and lies in `data`. */
	size_t length = attribute->len ? attribute->len : sizeof(attribute->data);
	uint64_t words[32];

	CHECK(length <= sizeof(words));
	memcpy(words, input_of(attribute), length);
	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++)
		if (addresses[i].command == command && addresses[i].attribute == attribute->attr_id)
			words[addresses[i].offset / 8] = stable_address(words[addresses[i].offset / 8]);
	note_bytes("    in", words, length);
}

static int record_command(command_t *command)
{
	enum command_id id = identify(command);

	note("command %#x driver %u", id, command->driver_id);
	for (attribute_t *at = command->attrs; at < command->attrs + command->num_attrs; at++) {
		note("  attribute %#x length %u flags %#x", at->attr_id, at->len, at->flags);
		if (!is_output(id, at->attr_id))
			note_input(id, at);
	}
	int error = tap_forward(command);

	note("  kernel answers %d", error);
	TALLY("kernel commands");
	TALLY_IF(error, "commands that the kernel refused");
	return error;
}

static int record_mapping(size_t length, int protection, int flags, off_t key)
{
	note("mmap %zu protection %#x flags %#x key %#lx", length, protection, flags, key);
	return 0;
}

void record_kernel(void)
{
	tap.command = record_command;
	mappings.before = record_mapping;
}
