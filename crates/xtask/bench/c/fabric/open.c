/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "open.h"

#include <dlfcn.h>

#include "harness.h"

static struct ibv_qp *newest_qp;

/* libfabric does not show its QPs, so this function stands in front of libefa's to learn of them. */
struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				  struct efadv_qp_init_attr *efa_attr, uint32_t inlen)
{
	__typeof__(efadv_create_qp_ex) *create = MUST(dlsym(RTLD_NEXT, "efadv_create_qp_ex"));

	return newest_qp = create(context, attr, efa_attr, inlen);
}

struct fabric fabric_open(const char *name, uint64_t caps, enum fi_threading threading, void *memory,
			  size_t length)
{
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_info *hints = MUST(fi_allocinfo());
	struct fid_fabric *parent;
	struct fabric fabric;

	hints->caps = caps;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->threading = threading;
	hints->fabric_attr->prov_name = strdup("efa");
	hints->fabric_attr->name = strdup(name);
	CHECK_OK(fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, hints, &fabric.info));
	fi_freeinfo(hints);
	CHECK(!strcmp(fabric.info->fabric_attr->name, name));
	CHECK_EQ(fabric.info->domain_attr->threading, threading);

	CHECK_OK(fi_fabric(fabric.info->fabric_attr, &parent, NULL));
	CHECK_OK(fi_domain(parent, fabric.info, &fabric.domain, NULL));
	CHECK_OK(fi_av_open(fabric.domain, &av_attr, &fabric.av, NULL));
	CHECK_OK(fi_mr_reg(fabric.domain, memory, length, FI_SEND | FI_RECV | FI_READ | FI_WRITE, 0, 0, 0,
			   &fabric.mr, NULL));
	return fabric;
}

struct fid_ep *fabric_endpoint(const struct fabric *fabric, struct fid_cq *cq, struct ibv_qp **qp)
{
	struct fid_ep *endpoint;

	newest_qp = NULL;
	CHECK_OK(fi_endpoint(fabric->domain, fabric->info, &endpoint, NULL));
	CHECK_OK(fi_ep_bind(endpoint, &fabric->av->fid, 0));
	CHECK_OK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK_OK(fi_enable(endpoint));
	*qp = MUST(newest_qp);
	return endpoint;
}
