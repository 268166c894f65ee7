/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Each of these prints what it tried, and ends the program if the provider misbehaves. */
#ifndef LIES_H
#define LIES_H

#include "harness.h"
#include "puppet.h"
#include "random.h"

void lie_in_completions(unsigned sub_cqs, long rounds);
void lie_in_replies(long rounds);

#endif
