// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "explore.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "quarantine.h"
#include "scheduler.h"

enum { MAX_STOPS = 1 << 16, CPU_SECONDS = 60, CLOCK_SECONDS = 600 };

/* Each overlap runs in a child process, which a fault ends. The parent reads this afterwards. */
static struct progress {
	struct tally tally;
	/* The schedule that is running. An offset of 0 means no stop. */
	struct stop stops[2];
} *progress;

static const char *const backlog_names[BACKLOG_COUNT] = {
	[NO_OLD_ENTRIES] = "no old entries",
	[OLD_ENTRIES] = "old entries waiting",
	[STALE_ENTRIES] = "old and stale entries waiting",
	[LONE_OLD_SEND] = "one old send waiting",
	[LONE_FLUSHED_SEND] = "one flushed send waiting",
	[LONE_STALE_SEND] = "one stale send waiting",
	[FULL_QUEUES] = "full queues",
};

bool either_is(const struct overlap *overlap, enum operation operation)
{
	return overlap->stopped == operation || overlap->rival == operation;
}

static void leave(struct queue_pair *pair, enum side side, enum fate fate)
{
	post_list(pair, side, fate, 1);
	serve(pair);
}

static void leave_both(struct queue_pair *pair, enum fate fate)
{
	leave(pair, SEND, fate);
	leave(pair, RECV, fate);
}

static void replace_qp(struct queue_pair *pair)
{
	uint16_t number = pair->nic.qp_num;

	destroy_qp(pair);
	create_qp(pair);
	CHECK_EQ(pair->nic.qp_num, number);
}

/* Creates the QP that a strand's operation works on, and writes that QP's part of the backlog to the CQ. */
static void set_up_own_qp(struct queue_pair *pair, enum operation operation, enum backlog backlog)
{
	const bool stale = backlog == STALE_ENTRIES || backlog == LONE_STALE_SEND;

	if (!ends_a_qp(operation) && !stale)
		return;
	create_qp(pair);
	if (stale) {
		leave(pair, SEND, COMPLETES);
		if (backlog == STALE_ENTRIES)
			leave(pair, RECV, COMPLETES);
		if (operation == CREATE) {
			destroy_qp(pair);
			return;
		}
		replace_qp(pair);
	}
	if (backlog == OLD_ENTRIES || backlog == STALE_ENTRIES)
		leave_both(pair, COMPLETES);
	else if (backlog == LONE_OLD_SEND || backlog == LONE_FLUSHED_SEND)
		leave(pair, SEND, backlog == LONE_OLD_SEND ? COMPLETES : IS_FLUSHED);
	leave_both(pair, STAYS_IN_FLIGHT);
}

static void set_up(const struct overlap *overlap)
{
	const enum backlog backlog = overlap->backlog;

	world_begin(backlog == FULL_QUEUES);
	if (backlog == FULL_QUEUES) {
		create_qp(&world.shared);
		post_list(&world.shared, either_is(overlap, POST_RECV) ? RECV : SEND, COMPLETES, DEPTH);
		serve(&world.shared);
		return;
	}
	if (backlog < LONE_OLD_SEND)
		create_qp(&world.shared);
	if (either_is(overlap, MOVE_TO_RESET))
		return;
	if (operations[overlap->stopped].kind == CONTROLS)
		set_up_own_qp(&world.own[0], overlap->stopped, backlog);
	if (operations[overlap->rival].kind == CONTROLS || operations[overlap->stopped].kind != CONTROLS)
		set_up_own_qp(&world.own[1], overlap->rival, backlog);
	if (backlog >= LONE_OLD_SEND)
		return;
	/* A provider may have separate code for an entry with an error status. */
	leave_both(&world.shared, COMPLETES);
	leave(&world.shared, SEND, IS_FLUSHED);
	leave_both(&world.shared, STAYS_IN_FLIGHT);
	world.shared.unsettled = either_is(overlap, RESET_SHARED);
}

static void check_and_clean_up(const struct overlap *overlap)
{
	if (either_is(overlap, MOVE_TO_RESET))
		ready_qp(world.shared.qp);
	if (world.shared.unsettled) {
		/* Nothing is promised of posts that overlap a reset, but the next reset must mend the QP. */
		reset_qp(&world.shared);
		world.shared.unsettled = false;
	}
	world_check_completions();
	if (!overlap->ignore_credit)
		world_check_credit();
	quarantine_relax();
	world_end();
	quarantine_end();
}

static struct strand strand_for(const struct overlap *overlap, int index, const struct stop *stop)
{
	progress->stops[index] = stop ? *stop : (struct stop){ 0 };
	return (struct strand){
		.run = operations[index ? overlap->rival : overlap->stopped].run,
		.argument = &world.own[index],
		.stop = stop,
	};
}

static void run_schedule(const struct overlap *overlap, const struct stop *stop, const struct stop *rival_stop)
{
	struct strand first = strand_for(overlap, 0, stop), second = strand_for(overlap, 1, rival_stop);

	set_up(overlap);
	interleave(&first, &second);
	check_and_clean_up(overlap);
	/* Up to its stop the first strand runs alone, as it did when the stops were listed. */
	if (stop && !first.stopped)
		FAIL("the operation took another path than before, and missed its stop");
	progress->tally.schedules++;
	progress->tally.with_a_wait += first.waited || second.waited;
	progress->tally.with_two_stops += second.stopped;
}

/* The stops of one of the two operations, when it runs alone. */
static size_t find_stops(const struct overlap *overlap, int index, bool every_instruction, struct stop *stops)
{
	struct strand strand = strand_for(overlap, index, NULL);
	size_t kept = 0;

	quarantine_begin();
	set_up(overlap);
	size_t count = list_stops(&strand, stops, MAX_STOPS);

	check_and_clean_up(overlap);
	for (size_t i = 0; i < count; i++)
		if (every_instruction || stops[i].visible)
			stops[kept++] = stops[i];
	CHECK(kept);
	return kept;
}

static void run_schedules(const struct overlap *overlap, struct effort effort)
{
	static struct stop stops[MAX_STOPS], rival_stops[MAX_STOPS];

	world_open(overlap->locking);
	/* What a context allocates on first use outlives the world, so the first run is not watched. */
	run_schedule(overlap, NULL, NULL);
	size_t count = find_stops(overlap, 0, effort.every_instruction, stops);

	for (size_t i = 0; i < count; i++) {
		quarantine_begin();
		run_schedule(overlap, &stops[i], NULL);
	}
	if (!effort.double_stops)
		return;
	count = find_stops(overlap, 0, false, stops);
	size_t rival_count = find_stops(overlap, 1, false, rival_stops);

	srandom(progress->tally.overlaps);
	for (unsigned int i = 0; i < effort.double_stops; i++) {
		const struct stop *stop = &stops[random() % count];

		quarantine_begin();
		run_schedule(overlap, stop, &rival_stops[random() % rival_count]);
	}
}

static void report(const struct overlap *overlap, int status)
{
	const enum operation both[] = { overlap->stopped, overlap->rival };

	if (WIFSIGNALED(status))
		fprintf(stderr, "%s\n", strsignal(WTERMSIG(status)));
	for (int i = 0; i < 2; i++) {
		const struct stop *stop = &progress->stops[i];

		fprintf(stderr, "    %s %s", i ? "beside" : "in", operations[both[i]].name);
		if (stop->offset)
			fprintf(stderr, ", stopped before instruction %x on pass %u", stop->offset, stop->pass + 1);
		fprintf(stderr, i ? ", with %s\n" : "\n", backlog_names[overlap->backlog]);
	}
}

bool explore(struct overlap overlap, struct effort effort)
{
	int status;

	if (!progress) {
		scheduler_start();
		progress = mmap(NULL, sizeof(*progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		CHECK(progress != MAP_FAILED);
	}
	progress->tally.overlaps++;
	pid_t child = fork();

	if (!child) {
		/* A limit on CPU time, unlike one on the clock, tells an endless loop from a busy machine. */
		CHECK_OK(setrlimit(RLIMIT_CPU, &(struct rlimit){ CPU_SECONDS, CPU_SECONDS + 1 }));
		/* This ends a provider that waits in some way that the scheduler does not know. */
		alarm(CLOCK_SECONDS);
		run_schedules(&overlap, effort);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	if (status)
		report(&overlap, status);
	return !status;
}

struct tally tally(void)
{
	return progress->tally;
}
