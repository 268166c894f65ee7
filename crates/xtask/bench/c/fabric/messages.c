/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Messages between two libfabric endpoints of one process. The request "WINDOW ROUNDS" repeats this
 * for each round: post WINDOW receives and sends, deliver them, and read the CQ once. The answer is
 * the nanoseconds per message, without the delivery.
 */
#include "delivery.h"
#include "measure.h"
#include "open.h"

enum { MESSAGE_BYTES = 64, MAX_WINDOW = 16, WARM_UP_WINDOWS = 8 };

struct message {
	struct fi_context2 send_context, recv_context;
	uint8_t sent[MESSAGE_BYTES], received[MESSAGE_BYTES];
};

static struct {
	struct fid_ep *sender, *receiver;
	fi_addr_t receiver_address;
	struct fid_cq *cq;
	void *descriptor;
	unsigned window, seed;
	struct message messages[MAX_WINDOW];
	struct fi_cq_msg_entry entries[2 * MAX_WINDOW];
} exchange;

static struct fid_ep *open_endpoint(const struct fabric *fabric, fi_addr_t *address)
{
	char name[64];
	size_t length = sizeof(name);
	struct ibv_qp *qp;
	struct fid_ep *endpoint = fabric_endpoint(fabric, exchange.cq, &qp);

	attach_qp(qp);
	CHECK_OK(fi_getname(&endpoint->fid, name, &length));
	CHECK_EQ(fi_av_insert(fabric->av, name, 1, address, 0, NULL), 1);
	return endpoint;
}

static void open_exchange(const char *name)
{
	struct fabric fabric = fabric_open(name, FI_MSG, FI_THREAD_DOMAIN, exchange.messages, sizeof(exchange.messages));
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_MSG };
	fi_addr_t sender_address;

	CHECK_OK(fi_cq_open(fabric.domain, &cq_attr, &exchange.cq, NULL));
	exchange.descriptor = fi_mr_desc(fabric.mr);
	exchange.sender = open_endpoint(&fabric, &sender_address);
	exchange.receiver = open_endpoint(&fabric, &exchange.receiver_address);
}

static void post_window(void *unused)
{
	struct message *end = exchange.messages + exchange.window;

	(void)unused;
	for (struct message *m = exchange.messages; m < end; m++)
		REQUIRE(!fi_recv(exchange.receiver, m->received, MESSAGE_BYTES, exchange.descriptor,
				 FI_ADDR_UNSPEC, &m->recv_context));
	for (struct message *m = exchange.messages; m < end; m++)
		REQUIRE(!fi_send(exchange.sender, m->sent, MESSAGE_BYTES, exchange.descriptor,
				 exchange.receiver_address, &m->send_context));
}

static void read_cq(void *unused)
{
	(void)unused;
	REQUIRE(fi_cq_read(exchange.cq, exchange.entries, 2 * exchange.window) == 2 * exchange.window);
}

static void run_window(unsigned window, struct sample *posts, struct sample *reads)
{
	exchange.window = window;
	for (unsigned i = 0; i < window; i++)
		fill_pattern(exchange.messages[i].sent, MESSAGE_BYTES, exchange.seed + i);
	posts ? measure_round(posts, post_window, NULL) : post_window(NULL);
	deliver_messages();
	reads ? measure_round(reads, read_cq, NULL) : read_cq(NULL);
	for (unsigned i = 0; i < window; i++)
		CHECK(has_pattern(exchange.messages[i].received, MESSAGE_BYTES, exchange.seed++));
}

int main(int argc, char **argv)
{
	unsigned window, rounds;

	if (argc != 2) {
		fprintf(stderr, "usage: %s efa|efa-direct < REQUESTS\n", argv[0]);
		return EXIT_FAILURE;
	}
	pin_thread(0);
	open_exchange(argv[1]);
	check_provider();
	/* Lets the endpoints post their own buffers, shake hands and grow their pools. */
	CHECK_EQ(fi_cq_read(exchange.cq, exchange.entries, 1), -FI_EAGAIN);
	for (unsigned i = 0; i < WARM_UP_WINDOWS; i++)
		run_window(MAX_WINDOW, NULL, NULL);

	while (scanf("%u %u", &window, &rounds) == 2) {
		struct sample posts = { .operations = window }, reads = posts;

		CHECK(window && window <= MAX_WINDOW);
		for (unsigned round = 0; round < rounds; round++)
			run_window(window, &posts, &reads);
		answer(nanoseconds_per_operation(&posts) + nanoseconds_per_operation(&reads), window * rounds);
	}
	return EXIT_SUCCESS;
}
