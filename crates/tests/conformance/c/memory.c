// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Memory regions and address handles. */
#include "spy.h"

#include <sys/mman.h>

CASE(register_by_address, "max_mr=2")
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	static uint8_t buffer[256];
	struct ibv_mr *first = MUST(ibv_reg_mr(pd, buffer + 3, 100, ACCESS_ALL));
	struct ibv_mr *second = MUST(ibv_reg_mr(pd, buffer, 1, IBV_ACCESS_RELAXED_ORDERING));

	CHECK(first->addr == buffer + 3 && first->pd == pd && first->context == pd->context);
	CHECK_EQ(first->length, 100);
	CHECK(first->lkey != second->lkey);
	CHECK_NULL(ibv_reg_mr(pd, buffer, 1, 0), ENOMEM);
	CHECK_OK(ibv_dereg_mr(first));
	MUST(ibv_reg_mr(pd, buffer, 1, 0));
}

CASE(bad_registrations)
{
	struct rig rig = rig_open();
	void *unmapped = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 0, 0), EINVAL);
	CHECK_NULL(ibv_reg_mr(rig.pd, rig.memory, 64, ACCESS_ALL | IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
	CHECK_NULL(ibv_reg_mr_iova(rig.pd, rig.memory, 64, 1, 0), EINVAL);
	CHECK_NULL(ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, -1, 0), EBADF);
	CHECK_OK(munmap(unmapped, 4096));
	CHECK_NULL(ibv_reg_mr(rig.pd, unmapped, 64, 0), EFAULT);
	rig_close(&rig);
}

/* Writes into a region at `iova` + 16, and checks that the bytes arrive at `memory` + 16. */
static void check_reachable(struct rig *rig, struct ibv_mr *mr, uint64_t iova, uint8_t *memory)
{
	fill_pattern(rig->memory, 100, 1);
	ibv_wr_start(rig->qpx);
	ibv_wr_rdma_write(rig_wr(rig, 1), mr->rkey, iova + 16);
	rig_wr_address(rig);
	rig_wr_sge(rig, 0, 100);
	CHECK_OK(ibv_wr_complete(rig->qpx));
	rig_expect(rig, 1);
	CHECK(all_bytes_are(memory, 16, 0));
	CHECK(has_pattern(memory + 16, 100, 1));
	CHECK_EQ(memory[116], 0);
}

CASE(register_at_another_iova)
{
	struct rig rig = rig_start(8);
	const uint64_t iova = 0x7654321000000;
	uint8_t *memory = rig.memory + RIG_MR_BYTES / 2;
	struct ibv_mr *mr = MUST(ibv_reg_mr_iova(rig.pd, memory, 4096, iova, ACCESS_ALL));

	check_reachable(&rig, mr, iova, memory);
	CHECK_OK(ibv_dereg_mr(mr));
	rig_close(&rig);
}

CASE(register_a_dmabuf)
{
	struct rig rig = rig_start(8);
	const uint64_t iova = 0x7654321000000, offset = 65536;
	struct dmabuf buffer = make_dmabuf(2 * offset);
	struct ibv_mr *mr = MUST(ibv_reg_dmabuf_mr(rig.pd, offset, 4096, iova, buffer.fd, ACCESS_ALL));

	CHECK_EQ(mr->length, 4096);
	check_reachable(&rig, mr, iova, buffer.memory + offset);
	CHECK_OK(ibv_dereg_mr(mr));
	rig_close(&rig);
}

static void reply_with_validity(void *validity)
{
	enum { VALIDITY_ATTR = 0x1001 };

	memcpy(command_bytes(VALIDITY_ATTR), validity, sizeof(uint16_t));
}

CASE(query_mr)
{
	struct rig rig = rig_open();

	/* The ids are 1, 2 and 3. Only those that the kernel marks valid may come through. */
	for (uint16_t valid = 0; valid < 16; valid++) {
		struct efadv_mr_attr attr;

		memset(&attr, 0xff, sizeof(attr));
		after_next_command(reply_with_validity, &valid);
		CHECK_OK(efadv_query_mr(rig.mr, &attr, sizeof(attr)));
		CHECK_EQ(attr.comp_mask, 0);
		CHECK_EQ(attr.ic_id_validity, valid & 7);
		CHECK_EQ(attr.recv_ic_id, valid & EFADV_MR_ATTR_VALIDITY_RECV_IC_ID ? 1 : 0);
		CHECK_EQ(attr.rdma_read_ic_id, valid & EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID ? 2 : 0);
		CHECK_EQ(attr.rdma_recv_ic_id, valid & EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID ? 3 : 0);
	}
}

static struct ibv_ah *try_ah(struct ibv_pd *pd)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	CHECK_OK(ibv_query_gid(pd->context, 1, 0, &attr.grh.dgid));
	return ibv_create_ah(pd, &attr);
}

CASE(address_handles, "max_ah=2")
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));
	/* AHs for one address share a number only within a PD. */
	struct ibv_pd *second_pd = MUST(ibv_alloc_pd(pd->context)), *third_pd = MUST(ibv_alloc_pd(pd->context));
	struct ibv_ah *first = MUST(try_ah(pd)), *second = MUST(try_ah(second_pd));
	struct efadv_ah_attr attr;

	CHECK(first->pd == pd && first->context == pd->context);
	CHECK(ah_number(first) != ah_number(second));
	memset(&attr, 0xff, sizeof(attr));
	CHECK_OK(efadv_query_ah(first, &attr, sizeof(attr)));
	CHECK_EQ(attr.comp_mask, 0);
	CHECK(all_bytes_are(attr.reserved, sizeof(attr.reserved), 0));

	CHECK_NULL(try_ah(third_pd), ENOMEM);
	CHECK_OK(ibv_destroy_ah(first));
	MUST(try_ah(third_pd));
}

CASE(create_ah_keeps_the_kernels_errno)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(open_device()));

	CHECK_NULL(ibv_create_ah(pd, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 2 }), EINVAL);
	CHECK_OK(ibv_dealloc_pd(pd));
}
