// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Protection and thread domains, memory regions, address handles and counters. */
#include <inttypes.h>

#include "world.h"

struct ibv_pd *any_pd(void)
{
	return ANY(world.pds) ?: world.pds[0];
}

struct ibv_ah *any_ah(void)
{
	return ANY(world.ahs) ?: world.ahs[0];
}

/* Avoided: C frees a parent domain while MRs and AHs still point to it. */
static bool holds_mr_or_ah(const struct ibv_pd *pd)
{
	bool holds = false;

	for (int i = 0; i < MRS; i++)
		holds |= world.mrs[i] && world.mrs[i]->pd == pd;
	for (int i = 0; i < AHS; i++)
		holds |= world.ahs[i] && world.ahs[i]->pd == pd;
	return holds;
}

/* Destroys the object that `place` points to, and sets `place` to NULL if that succeeds. */
#define DESTROY(function, place)                        \
	do {                                            \
		if (place && !STATUS(function(place)))  \
			place = NULL;                   \
	} while (0)

void step_pd(void)
{
	int place = between(1, PDS - 1);
	struct ibv_parent_domain_init_attr attr = {
		.pd = RARELY(20, 0, 1) ? any_pd() : NULL,
		.td = ANY(world.tds),
		.comp_mask = STRAY_BIT(4, 4),
	};

	if (world.pds[place]) {
		if (!world.is_parent[place] || !holds_mr_or_ah(world.pds[place]))
			DESTROY(ibv_dealloc_pd, world.pds[place]);
		TALLY_IF(world.pds[place], "domains that were in use");
		return;
	}
	world.is_parent[place] = !one_in(4);
	world.pds[place] = world.is_parent[place] ?
				   OBJECT(ibv_alloc_parent_domain(world.context, &attr)) :
				   OBJECT(ibv_alloc_pd(world.context));
	if (world.pds[place])
		note("PD %u context %d", world.pds[place]->handle,
		     world.pds[place]->context == world.context);
}

void step_td(void)
{
	struct ibv_td_init_attr attr = { .comp_mask = STRAY_BIT(10, 32) };
	int place = below(TDS);

	if (world.tds[place])
		DESTROY(ibv_dealloc_td, world.tds[place]);
	else if ((world.tds[place] = OBJECT(ibv_alloc_td(world.context, &attr))))
		note("TD context %d", world.tds[place]->context == world.context);
}

static struct ibv_mr *register_memory(struct ibv_pd *pd)
{
	unsigned access = ONE_OF(0, IBV_ACCESS_LOCAL_WRITE, ACCESS_ALL) | STRAY_BIT(4, 22);
	size_t offset = below(ARENA_BYTES / 2), length = RARELY(20, 0, below(ARENA_BYTES / 2));
	uint64_t iova = RARELY(8, edgy(), offset + (edgy() << 16));

	switch (below(3)) {
	case 0:
		return OBJECT(ibv_reg_mr(pd, ARENA + offset, length, access));
	case 1:
		return OBJECT(ibv_reg_mr_iova2(pd, ARENA + offset, length, iova, access));
	default:
		return OBJECT(ibv_reg_dmabuf_mr(pd, offset, length, iova,
						RARELY(8, -1, world.dmabuf), access));
	}
}

void step_mr(void)
{
	struct ibv_pd *pd = any_pd();
	int place = below(MRS);

	if (world.mrs[place]) {
		DESTROY(ibv_dereg_mr, world.mrs[place]);
		return;
	}
	struct ibv_mr *mr = world.mrs[place] = register_memory(pd);

	if (mr)
		note("MR %u keys %#x %#x at %p length %zu pd %d", mr->handle, mr->lkey, mr->rkey,
		     mr->addr, mr->length, mr->pd == pd);
}

void step_ah(void)
{
	struct ibv_ah_attr attr = { .is_global = !one_in(10), .port_num = RARELY(10, below(4), 1) };
	struct ibv_pd *pd = any_pd();
	int place = between(1, AHS - 1);

	if (world.ahs[place]) {
		DESTROY(ibv_destroy_ah, world.ahs[place]);
		return;
	}
	random_bytes(&attr.grh.dgid, sizeof(attr.grh.dgid));
	if ((world.ahs[place] = OBJECT(ibv_create_ah(pd, &attr))))
		note("AH %u pd %d", world.ahs[place]->handle, world.ahs[place]->pd == pd);
}

static struct efadv_memory_location any_location(void)
{
	size_t offset = 8 * below(ARENA_BYTES / 8 - 1) + RARELY(20, 4, 0);
	struct efadv_memory_location location = {
		.ptr = ARENA + offset,
		.dmabuf = { .offset = offset, .fd = RARELY(20, -1, world.dmabuf) },
		.type = RARELY(20, below(256), below(2)),
	};

	/* Avoided: C reads through a misaligned pointer, which the kernel never checks. */
	if (one_in(6) || (location.type == EFADV_MEMORY_LOCATION_DMABUF && offset % 8))
		location.ptr = NULL;
	return location;
}

void step_counter(void)
{
	struct ibv_comp_cntr_init_attr attr = {
		.comp_mask = STRAY_BIT(30, 32),
		.type = RARELY(20, below(3), IBV_COMP_CNTR_TYPE_WRS),
		.flags = STRAY_BIT(30, 32),
	};
	struct {
		struct efadv_comp_cntr_init_attr known;
		uint64_t unknown;
	} efa = {
		.known = { .comp_mask = STRAY_BIT(30, 64),
			   .flags = below(4) | STRAY_BIT(30, 32),
			   .comp_cntr_ext_mem = any_location(),
			   .err_cntr_ext_mem = any_location() },
		.unknown = STRAY_BIT(2, 64),
	};
	uint32_t inlen = RARELY(6, ONE_OF(0, 48, sizeof(efa)), sizeof(efa.known));
	int place = below(COUNTERS);

	/* Avoided: C passes on the EPROTONOSUPPORT of a kernel without counters. */
	if (!device_has(EFADV_DEVICE_ATTR_CAPS_COMP_CNTR))
		return;
	if (world.counters[place]) {
		DESTROY(ibv_destroy_comp_cntr, world.counters[place]);
		return;
	}
	world.counters[place] =
		one_in(3) ? OBJECT(ibv_create_comp_cntr(world.context, &attr)) :
			    OBJECT(efadv_create_comp_cntr(world.context, &attr, &efa.known, inlen));
	if (world.counters[place])
		note("counter %u", world.counters[place]->handle);
}

void step_use_counter(void)
{
	struct ibv_qp_attach_comp_cntr_attr attr = { .op_mask = RARELY(2, below(128), 1 << below(6)) };
	struct ibv_comp_cntr *counter = ANY(world.counters);
	uint64_t value = edgy(), completions = 1, errors = 1;
	struct qp *qp = ANY(world.qps);

	if (!counter)
		return;
	switch (below(5)) {
	case 0:
		STATUS(ibv_set_comp_cntr(counter, value));
		break;
	case 1:
		STATUS(ibv_set_err_comp_cntr(counter, value));
		break;
	case 2:
		STATUS(ibv_inc_comp_cntr(counter, value));
		break;
	case 3:
		STATUS(ibv_inc_err_comp_cntr(counter, value));
		break;
	default:
		TALLY_IF(qp && !STATUS(ibv_qp_attach_comp_cntr(qp->verbs, counter, &attr)),
			 "counters attached");
	}
	STATUS(ibv_read_comp_cntr(counter, &completions));
	STATUS(ibv_read_err_comp_cntr(counter, &errors));
	note("counts %" PRIu64 " and %" PRIu64, completions, errors);
	TALLY_IF(completions > 1, "counts read");
}

void destroy_domains(void)
{
	for (int place = 0; place < COUNTERS; place++)
		DESTROY(ibv_destroy_comp_cntr, world.counters[place]);
	for (int place = 0; place < MRS; place++)
		DESTROY(ibv_dereg_mr, world.mrs[place]);
	for (int place = 0; place < AHS; place++)
		DESTROY(ibv_destroy_ah, world.ahs[place]);
	/* A PD is busy until its parent domains have gone. */
	for (int turn = 0; turn < 2 * PDS; turn++)
		DESTROY(ibv_dealloc_pd, world.pds[turn % PDS]);
	for (int place = 0; place < TDS; place++)
		DESTROY(ibv_dealloc_td, world.tds[place]);
}
