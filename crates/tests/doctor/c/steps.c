// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * An MPI job that takes steps for ever, and is steered by files in its working folder:
 *
 *   compute    while it exists, every rank computes for 3 s between steps
 *   pause-N    while it exists, rank N does not call MPI; it writes its process id to `paused`, and
 *              then sleeps until the file is opened if that is a FIFO, and otherwise spins
 *
 * Rank N writes its process id to pid-N once it has exchanged messages with every other.
 */
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include <mpi.h>

#define MOST_RANKS 64

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static bool exists(const char *file)
{
	return access(file, F_OK) == 0;
}

static void write_pid(const char *name)
{
	FILE *file = fopen(name, "w");

	if (!file || fprintf(file, "%d\n", getpid()) < 0 || fclose(file))
		MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv)
{
	char pause_file[32], pid_file[32];
	int rank, outgoing[MOST_RANKS] = { 0 }, incoming[MOST_RANKS];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	snprintf(pause_file, sizeof(pause_file), "pause-%d", rank);
	snprintf(pid_file, sizeof(pid_file), "pid-%d", rank);
	for (long step = 0;; step++) {
		outgoing[0] = exists("compute");
		MPI_Alltoall(outgoing, 1, MPI_INT, incoming, 1, MPI_INT, MPI_COMM_WORLD);
		MPI_Allreduce(outgoing, incoming, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
		if (step == 1)
			write_pid(pid_file);
		for (double end = now() + 3 * incoming[0]; now() < end;)
			;
		if (exists(pause_file)) {
			write_pid("paused");
			while (exists(pause_file))
				close(open(pause_file, O_RDONLY));
		}
	}
}
