/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Moves memory out of every cache. */
#ifndef EVICT_H
#define EVICT_H

#include "queues.h"

/* Evicts the CQ's rings, to where a NIC's writes would leave them. */
void evict_completions(const struct queues *queues);

/* Makes malloc() put all that it allocates from now on where evict_state() finds it. */
void keep_state_in_heap(void);

/* Evicts all that the provider and libibverbs have allocated. `queues`, the rings and the code stay. */
void evict_state(const struct queues *queues);

#endif
