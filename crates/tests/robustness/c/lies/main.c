// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Gives the provider input that it must not trust.
 *
 * Usage: lies SEED SUB_CQS ROUNDS
 */
#include "lies.h"

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 4);
	seed_random(strtoull(argv[1], NULL, 0));
	lie_in_completions(atoi(argv[2]), atol(argv[3]));
	lie_in_replies(atol(argv[3]));
	return 0;
}
