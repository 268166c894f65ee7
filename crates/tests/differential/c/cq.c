// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Creating, arming and destroying CQs. */
#include <sys/mman.h>

#include "mappings.h"
#include "tap.h"
#include "world.h"

static struct ibv_cq_init_attr_ex any_attr(void)
{
	struct ibv_cq_init_attr_ex attr = {
		/* Avoided: C shifts by 64 when it rounds a depth of 0 up. */
		.cqe = RARELY(20, world.device.max_cqe + below(2), between(1, 1 << below(11))),
		.cq_context = (void *)(uintptr_t)below(100),
		.channel = one_in(3) ? world.channel : NULL,
		.comp_vector = below(world.context->num_comp_vectors + 1),
		.wc_flags = RARELY(3, below(128), IBV_WC_STANDARD_FLAGS) | STRAY_BIT(20, 64),
		.comp_mask = STRAY_BIT(30, 32),
	};
	int parent = below(PDS);

	if (one_in(2))
		attr.comp_mask |= IBV_CQ_INIT_ATTR_MASK_FLAGS;
	/* Avoided: C obeys `flags` even without its mask bit. */
	if (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS)
		attr.flags = below(2) * IBV_CREATE_CQ_ATTR_SINGLE_THREADED | STRAY_BIT(20, 32);
	if (world.pds[parent] && (world.is_parent[parent] || one_in(10)))
		attr.comp_mask |= IBV_CQ_INIT_ATTR_MASK_PD;
	/* Avoided: C crashes on a NULL parent domain. */
	attr.parent_domain = world.pds[parent] ?: world.pds[0];
	return attr;
}

/* Returns the dmabuf's descriptor. */
static int give_external_memory(struct cq *cq, struct efadv_cq_init_attr *efa, uint32_t depth)
{
	const size_t entry_bytes = 32, page = getpagesize();
	size_t offset = below(3) * page;
	int fd = memfd_create("cq", 0);

	cq->external_bytes = 2 * entry_bytes * depth * world.sub_cqs + page;
	CHECK_OK(ftruncate(fd, offset + cq->external_bytes));
	cq->external_memory =
		mmap(NULL, cq->external_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	CHECK(cq->external_memory != MAP_FAILED);
	efa->flags |= EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF;
	efa->ext_mem_dmabuf.buffer = cq->external_memory;
	efa->ext_mem_dmabuf.length = RARELY(10, entry_bytes, cq->external_bytes);
	efa->ext_mem_dmabuf.offset = offset;
	efa->ext_mem_dmabuf.fd = RARELY(20, -1, fd);
	return fd;
}

static void create_with_efadv(struct cq *cq, struct ibv_cq_init_attr_ex *attr)
{
	struct {
		struct efadv_cq_init_attr known;
		uint64_t unknown;
	} efa = {
		.known = { .comp_mask = STRAY_BIT(30, 64),
			   .wc_flags = below(4) | STRAY_BIT(30, 64),
			   .flags = STRAY_BIT(10, 63) << 1 },
		.unknown = STRAY_BIT(2, 64),
	};
	uint32_t inlen = RARELY(4, ONE_OF(0, 8, 16, sizeof(efa)), sizeof(efa.known));
	int dmabuf = one_in(3) ? give_external_memory(cq, &efa.known, attr->cqe) : -1;

	/* Avoided: C leaves the channel and the context out of the new CQ. */
	attr->channel = NULL;
	attr->cq_context = NULL;
	cq->ex = OBJECT(efadv_create_cq(world.context, attr, &efa.known, inlen));
	TALLY_IF(cq->ex && dmabuf >= 0, "CQs in a dmabuf");
	if (dmabuf >= 0)
		close(dmabuf);
}

static void free_cq(struct cq *cq)
{
	if (cq->external_memory)
		CHECK_OK(munmap(cq->external_memory, cq->external_bytes));
	forget_doorbell(&cq->doorbell);
	free(cq->entries);
	free(cq);
}

void create_cq(int place)
{
	struct cq *cq = MUST(calloc(1, sizeof(*cq)));
	struct ibv_cq_init_attr_ex attr = any_attr();

	if (world.endurance && place == 0)
		attr.cqe = between(64, 1024);
	note_bytes("asking for", &attr.cqe, sizeof(attr.cqe));
	switch (below(5)) {
	case 0:
		cq->verbs = OBJECT(ibv_create_cq(world.context, attr.cqe, attr.cq_context,
						 attr.channel, attr.comp_vector));
		break;
	case 1:
	case 2:
		cq->ex = OBJECT(ibv_create_cq_ex(world.context, &attr));
		break;
	default:
		create_with_efadv(cq, &attr);
	}
	if (cq->ex)
		cq->verbs = ibv_cq_ex_to_cq(cq->ex);
	if (!cq->verbs)
		return free_cq(cq);
	note("CQ %u depth %d, attr.cqe %u, context %p, channel %d held %d times", cq->verbs->handle,
	     cq->verbs->cqe, attr.cqe, cq->verbs->cq_context, cq->verbs->channel == world.channel,
	     world.channel->refcnt);
	if (cq->ex) {
		struct efadv_cq *efa = efadv_cq_from_ibv_cq_ex(cq->ex);

		note("masks %#x %#lx", cq->ex->comp_mask, efa->comp_mask);
		note_pointers("functions", &cq->ex->start_poll, &cq->ex->read_completion_wallclock_ns);
		note_pointers("EFA functions", &efa->wc_read_sgid, &efa->wc_is_unsolicited);
	}
	describe_cq(cq);
	device_add_cq(cq);
	world.cqs[place] = cq;
}

void destroy_cq(int place)
{
	if (STATUS(ibv_destroy_cq(world.cqs[place]->verbs))) {
		TALLY("CQs that were in use");
		return;
	}
	device_remove_cq(world.cqs[place]);
	free_cq(world.cqs[place]);
	world.cqs[place] = NULL;
	note("%zu bytes mapped, channel held %d times", mappings.bytes, world.channel->refcnt);
}

void step_cq(void)
{
	int place = below(CQS);

	(world.cqs[place] ? destroy_cq : create_cq)(place);
}

/* A passive device raises no events, so this one comes through a pipe, and is not acknowledged. */
static void deliver_event(struct ibv_cq *cq)
{
	struct ibv_comp_channel channel = *cq->channel;
	void *cq_context = NULL;
	int ends[2];

	CHECK_OK(pipe(ends));
	CHECK_EQ(write(ends[1], &cq, sizeof(cq)), sizeof(cq));
	channel.fd = ends[0];
	STATUS(ibv_get_cq_event(&channel, &cq, &cq_context));
	note("event for %p", cq_context);
	close(ends[0]);
	close(ends[1]);
}

void step_notify(void)
{
	struct cq *cq = ANY(world.cqs);

	if (!cq)
		return;
	if (cq->verbs->channel && one_in(2))
		deliver_event(cq->verbs);
	/* Avoided: C writes through NULL when it arms a CQ that has no doorbell. */
	int solicited_only = !cq->puppet.doorbell || one_in(10);

	STATUS(ibv_req_notify_cq(cq->verbs, solicited_only));
}
