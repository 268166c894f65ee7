/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Opens libfabric's objects, and shows the QP behind an endpoint. */
#ifndef OPEN_H
#define OPEN_H

#include <infiniband/verbs.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

/* A domain, which lasts as long as the program. */
struct fabric {
	struct fi_info *info;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_mr *mr;
};

/* Opens the fabric `efa` or `efa-direct`, and registers `memory` for every local use. */
struct fabric fabric_open(const char *name, uint64_t caps, enum fi_threading threading, void *memory,
			  size_t length);

/* Opens an endpoint whose requests all complete to `cq`, and gives its QP in `qp`. */
struct fid_ep *fabric_endpoint(const struct fabric *fabric, struct fid_cq *cq, struct ibv_qp **qp);

#endif
