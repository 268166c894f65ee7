// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* A rank for efa-doctor to look at. It prints a line, and then sends itself ten messages a second. */
#include "rig.h"

CASE(run)
{
	struct rig rig = RIG(0);
	struct ibv_wc wc;

	CHECK(puts("ready") >= 0 && !fflush(stdout));
	for (;;) {
		CHECK_OK(rig_recv(&rig, 0));
		CHECK_OK(rig_send(&rig, 0));
		for (int due = 2; due; usleep(100000))
			while (due && !rig_poll(&rig, &wc))
				due--;
	}
}
