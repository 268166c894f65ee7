/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Messages between two libfabric endpoints of one process. The request "WINDOW ROUNDS" repeats this
 * for each round: post WINDOW receives and sends, deliver them, and read the CQ once. The answer is
 * the nanoseconds per message, without the delivery.
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "measure.h"
#include "nic.h"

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

static struct fi_info *find_fabric(const char *name)
{
	struct fi_info *hints = MUST(fi_allocinfo()), *info;

	hints->caps = FI_MSG;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->fabric_attr->name = strdup(name);
	CHECK_OK(fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	CHECK(!strcmp(info->fabric_attr->name, name));
	return info;
}

static struct fid_ep *open_endpoint(struct fid_domain *domain, struct fi_info *info,
				    struct fid_av *av, fi_addr_t *address)
{
	char name[64];
	size_t length = sizeof(name);
	struct fid_ep *endpoint;

	CHECK_OK(fi_endpoint(domain, info, &endpoint, NULL));
	CHECK_OK(fi_ep_bind(endpoint, &av->fid, 0));
	CHECK_OK(fi_ep_bind(endpoint, &exchange.cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK_OK(fi_enable(endpoint));
	attach_endpoint();
	CHECK_OK(fi_getname(&endpoint->fid, name, &length));
	CHECK_EQ(fi_av_insert(av, name, 1, address, 0, NULL), 1);
	return endpoint;
}

static void open_exchange(const char *fabric_name)
{
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_MSG };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_info *info = find_fabric(fabric_name);
	fi_addr_t sender_address;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_mr *mr;

	CHECK_OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK_OK(fi_domain(fabric, info, &domain, NULL));
	CHECK_OK(fi_av_open(domain, &av_attr, &av, NULL));
	CHECK_OK(fi_cq_open(domain, &cq_attr, &exchange.cq, NULL));
	CHECK_OK(fi_mr_reg(domain, exchange.messages, sizeof(exchange.messages), FI_SEND | FI_RECV, 0,
			   0, 0, &mr, NULL));
	exchange.descriptor = fi_mr_desc(mr);
	exchange.sender = open_endpoint(domain, info, av, &sender_address);
	exchange.receiver = open_endpoint(domain, info, av, &exchange.receiver_address);
	fi_freeinfo(info);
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
