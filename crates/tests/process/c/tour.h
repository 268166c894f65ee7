/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every verb, as a list of named steps. The program plays the NIC. */
#ifndef TOUR_H
#define TOUR_H

#include "life.h"
#include "rig.h"

/* Gives each step in turn to `take`, which must run it once. */
void tour(void (*take)(const struct step *step));
/* Runs a step, and checks that it succeeds. */
void take_step(const struct step *step);

#endif
