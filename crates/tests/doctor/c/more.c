// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Posts 3 sends through libfabric, all with FI_MORE, and then runs its argument with its own process id in $JOB. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s failed\n", #holds), exit(1)))

int main(int argc, char **argv)
{
	static struct fi_context2 contexts[3];
	static char buffer[64], address[64], pid[16];
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_ep *ep;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_mr *mr;
	struct fi_msg message = { .msg_iov = &(struct iovec){ buffer, sizeof(buffer) }, .iov_count = 1 };

	CHECK(argc == 2 && hints);
	*hints->fabric_attr = (struct fi_fabric_attr){ .name = strdup("efa-direct") };
	*hints->ep_attr = (struct fi_ep_attr){ .type = FI_EP_RDM };
	hints->domain_attr->mr_mode = ~FI_MR_BASIC & ~FI_MR_SCALABLE;
	hints->mode = FI_CONTEXT2;
	CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) && !fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(!fi_domain(fabric, info, &domain, NULL) && !fi_endpoint(domain, info, &ep, NULL));
	CHECK(!fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL) && !fi_ep_bind(ep, &av->fid, 0));
	CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){ 0 }, &cq, NULL) && !fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
	CHECK(!fi_enable(ep) && !fi_mr_reg(domain, buffer, sizeof(buffer), FI_SEND, 0, 0, 0, &mr, NULL));
	CHECK(!fi_getname(&ep->fid, address, &(size_t){ sizeof(address) }));
	CHECK(fi_av_insert(av, address, 1, &message.addr, 0, NULL) == 1);

	message.desc = &(void *){ fi_mr_desc(mr) };
	for (int i = 0; i < 3; i++) {
		message.context = &contexts[i];
		CHECK(!fi_sendmsg(ep, &message, FI_MORE | FI_COMPLETION));
	}
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	snprintf(pid, sizeof(pid), "%d", getpid());
	CHECK(!setenv("JOB", pid, 1) && system(argv[1]) != -1);
	_exit(0);
}
