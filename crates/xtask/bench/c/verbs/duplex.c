/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * One thread posts while another polls the same QP. In each round the poster fills half the send
 * queue while the poller drains the other half, whose completions were written beforehand. So the
 * two contend as they would on a busy QP, and neither does the device's work on the clock.
 */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "measure.h"
#include "requests.h"

enum { DEPTH = 4096, HALF = DEPTH / 2 };

/* Whose move it is. The poller's moves are the odd ones. */
enum step { IDLE, WRITE_CQES, READY, POLL, POLLED, CHECK, QUIT = 7 };

struct duplex {
	_Alignas(128) _Atomic enum step step;
	_Alignas(128) struct queues *queues;
	const struct loop *loop;
	uint64_t first_id; /* of the half that is being drained */
	struct puppet_cqe cqes[HALF];
	uint64_t polled_ids[HALF];
};

static enum step await_move(struct duplex *duplex, bool poller)
{
	for (unsigned spins = 0;; spins++) {
		enum step step = atomic_load_explicit(&duplex->step, memory_order_acquire);

		if (step % 2 == poller)
			return step;
		/* Far longer than a round: the other thread has lost its CPU. */
		if (spins > 1000000)
			sched_yield();
	}
}

static void hand_over(struct duplex *duplex, enum step step)
{
	atomic_store_explicit(&duplex->step, step, memory_order_release);
}

static void poll_half(struct ibv_cq *cq, uint64_t *ids)
{
	struct ibv_wc wcs[MAX_BATCH];

	for (unsigned polled = 0; polled < HALF; polled += MAX_BATCH) {
		REQUIRE(ibv_poll_cq(cq, MAX_BATCH, wcs) == MAX_BATCH);
		for (unsigned i = 0; i < MAX_BATCH; i++) {
			REQUIRE(wcs[i].status == IBV_WC_SUCCESS);
			ids[polled + i] = wcs[i].wr_id;
		}
	}
}

static void *poller_main(void *argument)
{
	struct duplex *duplex = argument;
	struct ibv_cq *cq = ibv_cq_ex_to_cq(duplex->queues->cq);

	pin_thread(1);
	for (;;) {
		switch (await_move(duplex, true)) {
		case WRITE_CQES:
			for (unsigned i = 0; i < HALF; i++)
				puppet_write_cqe(&duplex->queues->puppet, 0, &duplex->cqes[i]);
			hand_over(duplex, READY);
			break;
		case POLL:
			poll_half(cq, duplex->polled_ids);
			hand_over(duplex, POLLED);
			break;
		case CHECK:
			for (unsigned i = 0; i < HALF; i++)
				REQUIRE(duplex->polled_ids[i] == duplex->first_id + i);
			hand_over(duplex, IDLE);
			break;
		default:
			return NULL;
		}
	}
}

static void post_half(struct duplex *duplex)
{
	for (unsigned posted = 0; posted < HALF; posted += ROUND) {
		duplex->loop->run(duplex->queues);
		duplex->queues->first_id += ROUND;
	}
}

static void post_while_polling(void *argument)
{
	hand_over(argument, POLL);
	post_half(argument);
	await_move(argument, false);
}

/* The poster reads its own WQEs: from the other core, that would pull the ring out of its cache. */
static void complete_half(struct duplex *duplex)
{
	struct puppet_qp *qp = &duplex->queues->lanes[0].puppet;
	struct puppet_send send;

	for (unsigned i = 0; i < HALF; i++) {
		REQUIRE(puppet_take_send(qp, &send) && send.phase_ok);
		duplex->cqes[i] = puppet_send_cqe(qp, &send);
	}
	duplex->first_id = duplex->queues->first_id - HALF;
	hand_over(duplex, WRITE_CQES);
	await_move(duplex, false);
}

void time_duplex(const struct rig *rig, const struct job *job)
{
	const struct loop *loop = job->loop;
	static struct duplex duplex;
	struct sample sample = { .operations = HALF };
	struct queue_shape shape = job->shape;
	pthread_t poller;

	REQUIRE(loop->kind == POSTS_SESSIONS && !shape.thread_domain);
	shape.depth = DEPTH;
	duplex.queues = queues_create(rig, shape, loop->request);
	duplex.loop = loop;
	duplex.step = IDLE;
	REQUIRE(!pthread_create(&poller, NULL, poller_main, &duplex));

	post_half(&duplex);
	while (sample.rounds < job->rounds) {
		complete_half(&duplex);
		run_round(&sample, post_while_polling, &duplex);
		hand_over(&duplex, CHECK);
		await_move(&duplex, false);
	}

	hand_over(&duplex, QUIT);
	REQUIRE(!pthread_join(poller, NULL));
	queues_destroy(duplex.queues);
	answer_time(&sample);
}
