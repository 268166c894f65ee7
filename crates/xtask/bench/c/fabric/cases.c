/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The client cases on libfabric's direct data path. It answers the `warm` requests of verbs/main.c, and
 * has the same NIC check each request's bytes. That path has no entry points of its own, so each case
 * makes the call of the `efa-direct` fabric that leads straight to it.
 */
#include <rdma/fi_rma.h>

#include "loops.h"
#include "measure.h"
#include "open.h"

/* What fi_getname() gives on EFA. */
struct address {
	union ibv_gid gid;
	uint16_t qp_num, padding;
	uint32_t qkey;
	void *reserved;
};

static uint8_t memory[2 * MAX_BUFFERS * MESSAGE_BYTES];

/* An endpoint with a CQ of its own, and the requests that a loop posts again and again. */
struct bed {
	const struct loop *loop;
	struct fid_ep *endpoint;
	struct fid_cq *cq;
	struct queues *nic; /* only what nic.c reads is filled in */
	struct iovec buffers[MAX_BUFFERS], receive_buffer;
	void *descriptors[MAX_BUFFERS];
	struct fi_rma_iov remote;
	struct fi_msg send, receive;
	struct fi_msg_rma rdma;
	struct fi_context2 contexts[ROUND];
	struct fi_cq_data_entry entries[ROUND + MAX_BATCH];
};

static void refuse_the_provider(void)
{
	FAIL("libfabric ignored FI_EFA_USE_DATA_PATH_DIRECT");
}

static void attach_nic(struct bed *bed, const struct fabric *fabric, struct ibv_qp *qp, union ibv_gid gid)
{
	struct queues *nic = bed->nic = MUST(calloc(1, sizeof(*nic) + sizeof(*nic->lanes)));
	/* A PD has one number for all the handles of an address. */
	struct ibv_ah *ah = MUST(ibv_create_ah(qp->pd, &(struct ibv_ah_attr){ .grh.dgid = gid, .is_global = 1, .port_num = 1 }));
	const struct request *request = &bed->loop->request;
	uint32_t key = fi_mr_key(fabric->mr);

	nic->ah_number = ah_number(ah);
	CHECK_OK(ibv_destroy_ah(ah));
	nic->request = *request;
	nic->lane_count = 1;
	for (unsigned i = 0; i < request->buffers; i++) {
		nic->pieces[i].addr = bed->buffers[i].iov_base;
		nic->sges[i] = (struct ibv_sge){ (uintptr_t)bed->buffers[i].iov_base, request->lengths[i], key };
	}
	nic->recv_sge = (struct ibv_sge){ (uintptr_t)memory, MESSAGE_BYTES, key };
	CHECK_OK(puppet_cq_attach(&nic->puppet, qp->send_cq, 1));
	CHECK_OK(puppet_qp_attach(&nic->lanes[0].puppet, qp));
	ibv_qp_to_qp_ex(qp)->wr_start = (void *)refuse_the_provider;
	((struct ibv_cq_ex *)qp->send_cq)->start_poll = (void *)refuse_the_provider;
}

static struct bed *bed_open(const struct fabric *fabric, const struct loop *loop)
{
	struct fi_cq_attr cq_attr = { .size = 2 * ROUND, .format = FI_CQ_FORMAT_DATA };
	struct bed *bed = MUST(calloc(1, sizeof(*bed)));
	const struct request *request = &loop->request;
	struct address address;
	size_t length = sizeof(address);
	struct ibv_qp *qp;
	fi_addr_t peer;

	bed->loop = loop;
	CHECK_OK(fi_cq_open(fabric->domain, &cq_attr, &bed->cq, NULL));
	bed->endpoint = fabric_endpoint(fabric, bed->cq, &qp);
	CHECK_OK(fi_getname(&bed->endpoint->fid, &address, &length));
	address.qp_num = PEER_QP;
	address.qkey = QKEY;
	CHECK_EQ(fi_av_insert(fabric->av, &address, 1, &peer, 0, NULL), 1);

	/* libfabric makes a message inline whenever it fits, which is so in just the cases that ask for it. */
	for (unsigned i = 0; i < MAX_BUFFERS; i++) {
		bed->buffers[i] = (struct iovec){ memory + 2 * i * MESSAGE_BYTES, request->lengths[i] };
		bed->descriptors[i] = fi_mr_desc(fabric->mr);
	}
	bed->receive_buffer = (struct iovec){ memory, MESSAGE_BYTES };
	bed->remote = (struct fi_rma_iov){ REMOTE_ADDRESS, request->lengths[0], REMOTE_KEY };
	bed->receive = (struct fi_msg){ &bed->receive_buffer, bed->descriptors, 1, FI_ADDR_UNSPEC, NULL, 0 };
	bed->send = (struct fi_msg){ bed->buffers, bed->descriptors, request->buffers, peer, NULL, htobe32(IMMEDIATE) };
	bed->rdma = (struct fi_msg_rma){ bed->buffers, bed->descriptors, 1, peer, &bed->remote, 1, NULL, bed->send.data };
	attach_nic(bed, fabric, qp, address.gid);
	return bed;
}

static void bed_close(struct bed *bed)
{
	CHECK_OK(fi_close(&bed->endpoint->fid));
	CHECK_OK(fi_close(&bed->cq->fid));
	free(bed->nic);
	free(bed);
}

/* Posts a round with `call`, with one doorbell for each batch. */
#define POST_ROUND(bed, call, message, flags)                                             \
	for (unsigned i = 0, last = bed->loop->batch - 1; i < ROUND; i++) {               \
		bed->message.context = &bed->contexts[i];                                 \
		REQUIRE(!call(bed->endpoint, &bed->message, flags | (~i & last ? FI_MORE : 0))); \
	}

static void post_round(void *argument)
{
	struct bed *bed = argument;
	const struct request *request = &bed->loop->request;
	uint64_t flags = FI_COMPLETION | (request->has_imm ? FI_REMOTE_CQ_DATA : 0);

	if (bed->loop->traffic == RECVS)
		POST_ROUND(bed, fi_recvmsg, receive, flags)
	else if (request->op == PUPPET_OP_RDMA_READ)
		POST_ROUND(bed, fi_readmsg, rdma, flags)
	else if (request->op == PUPPET_OP_RDMA_WRITE)
		POST_ROUND(bed, fi_writemsg, rdma, flags)
	else
		POST_ROUND(bed, fi_sendmsg, send, flags)
}

static void poll_round(void *argument)
{
	struct bed *bed = argument;

	for (unsigned i = 0; i < ROUND; i += MAX_BATCH)
		REQUIRE(fi_cq_read(bed->cq, &bed->entries[i], MAX_BATCH) == MAX_BATCH);
}

static void poll_nothing(void *argument)
{
	struct bed *bed = argument;

	for (unsigned i = 0; i < ROUND; i++)
		REQUIRE(fi_cq_read(bed->cq, bed->entries, MAX_BATCH) == -FI_EAGAIN);
}

/* Two beds that are polled in turn. Each poll first reveals the one completion that the next will find. */
struct turns {
	struct bed **beds;
	uint8_t *reveals[ROUND];
};

static void poll_in_turn(void *argument)
{
	struct turns *turns = argument;

	for (unsigned i = 0; i < ROUND; i++) {
		struct bed *bed = turns->beds[i % 2];

		*turns->reveals[i] ^= PHASE_BIT;
		REQUIRE(fi_cq_read(bed->cq, &bed->entries[i / 2], MAX_BATCH) == 1);
	}
}

/* Posts the requests that `count` completions need, off the clock, and writes those. */
static void deliver(struct bed *bed, unsigned count)
{
	enum traffic traffic = bed->loop->traffic;

	for (unsigned i = 0; i < count && traffic != UNSOLICITED; i++) {
		bed->send.context = bed->receive.context = &bed->contexts[i];
		if (completion_opcode(traffic, i) == IBV_WC_SEND)
			REQUIRE(!fi_sendmsg(bed->endpoint, &bed->send, FI_COMPLETION));
		else
			REQUIRE(!fi_recvmsg(bed->endpoint, &bed->receive, FI_COMPLETION));
	}
	complete_requests(bed->nic, traffic, count);
}

static void check_entries(struct bed *bed, unsigned count)
{
	enum traffic traffic = bed->loop->traffic;

	for (unsigned i = 0; i < count; i++) {
		const struct fi_cq_data_entry *entry = &bed->entries[i];

		REQUIRE(traffic == UNSOLICITED ? be32toh(entry->data) == i : entry->op_context == &bed->contexts[i]);
		REQUIRE(entry->len == (completion_opcode(traffic, i) & IBV_WC_RECV ? MESSAGE_BYTES : 0));
	}
	memset(bed->entries, 0, sizeof(bed->entries));
}

static void run_lone_polls(struct sample *sample, struct bed **beds)
{
	uint8_t unused = 0;
	struct turns turns = { .beds = beds, .reveals[ROUND - 1] = &unused };

	deliver(beds[0], ROUND / 2);
	deliver(beds[1], ROUND / 2);
	for (unsigned i = 1; i < ROUND; i++) {
		turns.reveals[i - 1] = phase_byte(beds[i % 2]->nic, (ROUND - 1 - i) / 2);
		*turns.reveals[i - 1] ^= PHASE_BIT;
	}
	run_round(sample, poll_in_turn, &turns);
	check_entries(beds[0], ROUND / 2);
	check_entries(beds[1], ROUND / 2);
}

static void run_case(struct sample *sample, struct bed **beds)
{
	struct bed *bed = beds[0];

	switch (bed->loop->kind) {
	case POSTS_SESSIONS:
	case POSTS_LISTS:
		run_round(sample, post_round, bed);
		complete_requests(bed->nic, bed->loop->traffic, ROUND);
		poll_round(bed);
		return check_entries(bed, ROUND);
	case POLLS:
		deliver(bed, ROUND);
		run_round(sample, poll_round, bed);
		return check_entries(bed, ROUND);
	case POLLS_ALONE:
		return run_lone_polls(sample, beds);
	case POLLS_NOTHING:
		return run_round(sample, poll_nothing, bed);
	default:
		FAIL("%s is not a client case", bed->loop->name);
	}
}

int main(void)
{
	struct fabric fabrics[2];
	unsigned thread_domain, rounds;
	char name[32];

	pin_thread(0);
	fill_pattern(memory, sizeof(memory), 1);
	for (unsigned i = 0; i < 2; i++) {
		fabrics[i] = fabric_open("efa-direct", FI_MSG | FI_RMA, i ? FI_THREAD_DOMAIN : FI_THREAD_SAFE,
					 memory, sizeof(memory));
		fabrics[i].info->tx_attr->size = fabrics[i].info->rx_attr->size = ROUND;
	}
	check_provider();
	while (scanf(" warm %31s %u 1 0 %u", name, &thread_domain, &rounds) == 3) {
		const struct fabric *fabric = &fabrics[!!thread_domain];
		const struct loop *loop = find_loop(name);

		CHECK(loop);
		struct bed *beds[] = { bed_open(fabric, loop), bed_open(fabric, loop) };
		struct sample sample = { .operations = ROUND };

		while (sample.rounds < rounds)
			run_case(&sample, beds);
		bed_close(beds[0]);
		bed_close(beds[1]);
		answer_time(&sample);
	}
	CHECK(feof(stdin));
	return EXIT_SUCCESS;
}
