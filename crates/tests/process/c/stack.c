/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The smallest stack that a thread can have on x86-64. */
#include "own_stack.h"
#include "tour.h"

/*
 * The C library keeps 4 KiB of a thread's 16 for itself. Under `efa-sim --provider` it would keep
 * more, so the stack here is not a thread's.
 */
enum { USABLE_BYTES = 12 * 1024 };

static void take_the_tour(void)
{
	tour(take_step);
}

CASE(every_verb_fits_in_16_kib, PASSIVE "with_log=false,true")
{
	if (setting("with_log")) {
		setenv("VERBS_LOG_LEVEL", "4", true);
		setenv("VERBS_LOG_FILE", "/dev/null", true);
	}
	run_on_stack(take_the_tour, USABLE_BYTES);
}
