// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Runs the life cycle once for each kernel command, mapping and allocation in it, failing that one.
 *
 * Usage: failures SUB_CQS
 */
#include <dirent.h>
#include <dlfcn.h>
#include <sys/wait.h>

#include "harness.h"
#include "heap.h"
#include "life.h"
#include "mappings.h"
#include "tap.h"

/* No library gives this error of its own accord, or a meaning to it. */
#define PLANTED_ERROR EXFULL

enum resource { COMMANDS, MAPPINGS, ALLOCATIONS };

static const struct plan {
	const char *name;
	enum resource resource;
	int error;
	/* The fault lasts: every later call of that kind fails too. */
	bool lasting;
} plans[] = {
	{ "commands failed", COMMANDS, PLANTED_ERROR, false },
	{ "mappings failed", MAPPINGS, PLANTED_ERROR, false },
	{ "allocations failed", ALLOCATIONS, ENOMEM, false },
	{ "points at which memory ran out", ALLOCATIONS, ENOMEM, true },
	{ "points at which the device went", COMMANDS, EIO, true },
};

static const struct plan *plan;
static long countdown;
static bool paused, struck;

static int fault(enum resource resource)
{
	if (paused || resource != plan->resource)
		return 0;
	countdown--;
	if (countdown > 0 || (countdown < 0 && !plan->lasting))
		return 0;
	struck = true;
	return plan->error;
}

static int on_command(command_t *command)
{
	/* libibverbs probes with an empty command, and expects it to fail. */
	bool is_probe = identify(command) & WRITE(0) && !find_attribute(command, CORE_IN);

	return (is_probe ? 0 : fault(COMMANDS)) ?: tap_forward(command);
}

static int on_mapping(size_t length, int protection, int flags, off_t key)
{
	(void)length, (void)protection, (void)flags, (void)key;
	return fault(MAPPINGS);
}

/* The blocks that the provider and libibverbs have allocated themselves, and not yet freed. */
static void *blocks[1024];
static long block_count;

static void *library_of(const void *code)
{
	Dl_info library;

	return dladdr(code, &library) ? library.dli_fbase : NULL;
}

static void *provider, *libibverbs;

static void *on_allocation(struct allocation allocation)
{
	void *caller = library_of(allocation.caller);

	if (caller != provider && caller != libibverbs)
		return heap_forward(allocation);
	if (fault(ALLOCATIONS))
		return NULL;
	CHECK(block_count < (long)ARRAY_SIZE(blocks));
	return blocks[block_count++] = MUST(heap_forward(allocation));
}

static void on_free(void *block)
{
	for (long i = 0; i < block_count; i++)
		if (blocks[i] == block)
			blocks[i] = blocks[--block_count];
	heap_forward_free(block);
}

struct holdings {
	long blocks, mappings, descriptors, kernel_objects;
};

static struct holdings holdings(void)
{
	struct holdings now = { block_count, mappings.count, 0, tap.kernel_objects };
	DIR *descriptors = MUST(opendir("/proc/self/fd"));

	while (readdir(descriptors))
		now.descriptors++;
	closedir(descriptors);
	return now;
}

static void check_nothing_leaked(struct holdings before, const char *when)
{
	struct holdings now = holdings();

	if (memcmp(&now, &before, sizeof(now)))
		FAIL("%s: %s leaked %ld blocks, %ld mappings, %ld descriptors, %ld kernel objects",
		     plan->name, when, now.blocks - before.blocks, now.mappings - before.mappings,
		     now.descriptors - before.descriptors, now.kernel_objects - before.kernel_objects);
}

/* Checks that the step fails if and only if it met the fault, and returns whether it failed. */
static bool fails(const struct step *step)
{
	/* With RDMAV_ALLOW_DISASSOC_DESTROY, a destroy that meets EIO has succeeded. */
	bool must_succeed = step->object && plan->lasting;

	struck = false;
	errno = 0;
	int error = step->run(), expected = struck && !must_succeed ? plan->error : 0;

	if (error != expected || (error && errno != error))
		FAIL("%s: %s gave %d with errno %d, expected %d", plan->name, step->name, error, errno,
		     expected);
	return error;
}

/* After one fault the step must leave nothing behind, break no object, and succeed on a second try. */
static void live_with_one_fault(void)
{
	for (const struct step *step = steps; step < steps + step_count; step++) {
		struct holdings before = holdings();

		if (!fails(step))
			continue;
		check_nothing_leaked(before, step->name);
		paused = true;
		use_everything();
		paused = false;
		CHECK(!fails(step));
	}
}

/* Under a fault that lasts, it must still be possible to destroy every object. */
static void live_with_lasting_fault(void)
{
	bool stopped = false;

	for (const struct step *step = steps; step < steps + step_count; step++)
		if (step->object ? *(void **)step->object != NULL : !stopped)
			stopped |= fails(step);
	/* Closing the device frees these. */
	if (plan->resource == COMMANDS)
		tap.kernel_objects = 0;
}

static void fail_each_in_turn(void)
{
	struct holdings before = holdings();
	long turn = 0;

	do {
		countdown = ++turn;
		(plan->lasting ? live_with_lasting_fault : live_with_one_fault)();
		check_nothing_leaked(before, "the life cycle");
	} while (countdown <= 0);
	CHECK(turn > 1);
	printf("%ld %s\n", turn - 1, plan->name);
}

/* libibverbs looks for devices once in a process, so each try needs one of its own. */
static void fail_discovery(void)
{
	enum { NOT_STRUCK = 1 };
	long turn = 0;
	int status;

	plan = &plans[ALLOCATIONS];
	do {
		countdown = ++turn;
		if (!fork()) {
			heap = (struct heap){ on_allocation, on_free };
			struct ibv_device **devices = ibv_get_device_list(NULL);

			CHECK(struck ? devices || errno : devices && devices[0]);
			_exit(struck ? 0 : NOT_STRUCK);
		}
		CHECK(wait(&status) > 0 && WIFEXITED(status));
	} while (status == 0);
	CHECK(WEXITSTATUS(status) == NOT_STRUCK && turn > 1);
	printf("%ld %s\n", turn - 1, plan->name);
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	CHECK_OK(setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1));
	provider = MUST(library_of(efadv_query_device));
	libibverbs = MUST(library_of(ibv_open_device));
	CHECK(provider != library_of(main));
	fail_discovery();
	prepare_life(atoi(argv[1]));
	tap.command = on_command;
	mappings.before = on_mapping;
	heap = (struct heap){ on_allocation, on_free };
	for (plan = plans; plan < plans + ARRAY_SIZE(plans); plan++)
		fail_each_in_turn();
	return 0;
}
