/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Sleeps in fi_cq_sread for messages that another thread sends later. Each must wake it. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s failed\n", #holds), exit(1)))

enum { MESSAGES = 10, SIZE = 64 };

static struct fid_ep *endpoint;
static struct fid_mr *region;
static fi_addr_t self;
static char buffer[2][SIZE];
static struct fi_context2 contexts[2][MESSAGES];

static void *send_slowly(void *unused)
{
	for (int i = 0; i < MESSAGES; i++) {
		usleep(20000);
		CHECK(!fi_send(endpoint, buffer[0], SIZE, fi_mr_desc(region), self, &contexts[0][i]));
	}
	return unused;
}

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fi_cq_attr polled = { .format = FI_CQ_FORMAT_CONTEXT }, waited = polled;
	struct fid_cq *sends, *receives;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *vector;
	pthread_t sender;
	char name[64];

	CHECK(hints);
	hints->caps = FI_MSG;
	hints->mode = FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_SAFE;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->name = strdup("efa-direct");
	waited.wait_obj = FI_WAIT_FD;
	CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
	CHECK(!fi_cq_open(domain, &polled, &sends, NULL) && !fi_cq_open(domain, &waited, &receives, NULL));
	CHECK(!fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &vector, NULL));
	CHECK(!fi_endpoint(domain, info, &endpoint, NULL) && !fi_ep_bind(endpoint, &vector->fid, 0));
	CHECK(!fi_ep_bind(endpoint, &sends->fid, FI_TRANSMIT) && !fi_ep_bind(endpoint, &receives->fid, FI_RECV));
	CHECK(!fi_enable(endpoint) && !fi_getname(&endpoint->fid, name, &(size_t){ sizeof(name) }));
	CHECK(fi_av_insert(vector, name, 1, &self, 0, NULL) == 1);
	CHECK(!fi_mr_reg(domain, buffer, sizeof(buffer), FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));

	for (int i = 0; i < MESSAGES; i++)
		CHECK(!fi_recv(endpoint, buffer[1], SIZE, fi_mr_desc(region), FI_ADDR_UNSPEC, &contexts[1][i]));
	CHECK(!pthread_create(&sender, NULL, send_slowly, NULL));
	for (int i = 0; i < MESSAGES; i++)
		CHECK(fi_cq_sread(receives, &(struct fi_cq_entry){ 0 }, 1, NULL, -1) == 1);
	CHECK(!pthread_join(sender, NULL));
	puts("every message woke the reader");
	return 0;
}
