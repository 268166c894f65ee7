/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Two libfabric endpoints exchange a message before a fork, and another while the child lives. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

/* Large enough to travel by RDMA. */
#define SIZE (2 << 20)
#define CHECK(condition) check(__LINE__, #condition, (condition))

static struct fid_cq *cq;
static struct fid_ep *endpoints[2];
static fi_addr_t addresses[2];
static char outgoing[SIZE], incoming[SIZE];

static void check(int line, const char *text, int holds)
{
	if (holds)
		return;
	fprintf(stderr, "line %d: %s failed\n", line, text);
	exit(1);
}

static void open_endpoints(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_CONTEXT };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *vectors[2];

	CHECK(hints != NULL);
	hints->caps = FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("efa");
	CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(!fi_domain(fabric, info, &domain, NULL));
	CHECK(!fi_cq_open(domain, &cq_attr, &cq, NULL));
	for (int i = 0; i < 2; i++) {
		CHECK(!fi_av_open(domain, &av_attr, &vectors[i], NULL));
		CHECK(!fi_endpoint(domain, info, &endpoints[i], NULL));
		CHECK(!fi_ep_bind(endpoints[i], &cq->fid, FI_TRANSMIT | FI_RECV));
		CHECK(!fi_ep_bind(endpoints[i], &vectors[i]->fid, 0));
		CHECK(!fi_enable(endpoints[i]));
	}
	for (int i = 0; i < 2; i++) {
		char name[64];
		size_t length = sizeof(name);

		CHECK(!fi_getname(&endpoints[i]->fid, name, &length));
		CHECK(fi_av_insert(vectors[1 - i], name, 1, &addresses[i], 0, NULL) == 1);
	}
}

static int progress(void)
{
	struct fi_cq_entry entry;
	ssize_t found = fi_cq_read(cq, &entry, 1);

	CHECK(found == 1 || found == -FI_EAGAIN);
	usleep(20);
	return found == 1;
}

static void exchange(char first_byte)
{
	int completions = 0;
	ssize_t result;

	for (int i = 0; i < SIZE; i++)
		outgoing[i] = first_byte + i % 251;
	CHECK(!fi_trecv(endpoints[1], incoming, SIZE, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	while ((result = fi_tsend(endpoints[0], outgoing, SIZE, NULL, addresses[1], 1, NULL)) == -FI_EAGAIN)
		completions += progress();
	CHECK(!result);
	while (completions < 2)
		completions += progress();
	CHECK(!memcmp(incoming, outgoing, SIZE));
}

int main(void)
{
	int gate[2], status;
	char unused;

	open_endpoints();
	exchange('a');
	CHECK(!pipe(gate));
	pid_t child = fork();

	CHECK(child >= 0);
	if (!child) {
		close(gate[1]);
		/* What arrives for the parent must not show in the child's copy. */
		_exit(read(gate[0], &unused, 1) != 0 || incoming[0] != 'a');
	}
	exchange('b');
	close(gate[1]);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	puts("the message arrived");
	return 0;
}
