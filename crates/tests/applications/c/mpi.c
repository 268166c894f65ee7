/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Point-to-point messages from 1 byte to 16 MiB, allreduce and alltoall, with every byte checked. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <mpi.h>

#define LARGEST (16 << 20)

static int rank, ranks;
static uint8_t *outgoing, *incoming;

static void expect(int holds, const char *what, int size)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d: wrong data in %s of size %d\n", rank, what, size);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint8_t byte_of(int from, int to, int size, int index)
{
	return (uint32_t)(index + 1 + size * 31u + from * 7919u + to * 104729u) * 2654435761u >> 24;
}

static void fill(uint8_t *bytes, int to, int size)
{
	for (int i = 0; i < size; i++)
		bytes[i] = byte_of(rank, to, size, i);
}

static int is_from(const uint8_t *bytes, int from, int size)
{
	for (int i = 0; i < size; i++)
		if (bytes[i] != byte_of(from, rank, size, i))
			return 0;
	return 1;
}

static void ring(int size)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, received;
	MPI_Status status;

	fill(outgoing, next, size);
	MPI_Sendrecv(outgoing, size, MPI_BYTE, next, 0, incoming, LARGEST, MPI_BYTE, previous, 0,
		     MPI_COMM_WORLD, &status);
	MPI_Get_count(&status, MPI_BYTE, &received);
	expect(received == size && is_from(incoming, previous, size), "a message", size);
}

static void allreduce(int count)
{
	int64_t *terms = (int64_t *)outgoing, *sums = (int64_t *)incoming;

	for (int i = 0; i < count; i++)
		terms[i] = (int64_t)(rank + 1) * (i + 1);
	MPI_Allreduce(terms, sums, count, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect(sums[i] == (int64_t)ranks * (ranks + 1) / 2 * (i + 1), "an allreduce", count);
}

static void alltoall(int size)
{
	for (int peer = 0; peer < ranks; peer++)
		fill(outgoing + peer * size, peer, size);
	MPI_Alltoall(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		expect(is_from(incoming + peer * size, peer, size), "an alltoall", size);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	outgoing = malloc(LARGEST);
	incoming = malloc(LARGEST);
	if (!outgoing || !incoming)
		MPI_Abort(MPI_COMM_WORLD, 2);

	for (int size = 1; size <= LARGEST; size *= 4)
		ring(size);
	for (int count = 1; count <= LARGEST / 64; count *= 64)
		allreduce(count);
	for (int size = 1; size <= LARGEST / ranks; size *= 64)
		alltoall(size);

	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks checked every byte\n", ranks);
	return MPI_Finalize();
}
