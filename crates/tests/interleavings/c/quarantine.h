/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Makes the memory that the provider frees or unmaps inaccessible, and keeps its addresses from
 * being used again, so that any later access to it faults.
 */
#ifndef QUARANTINE_H
#define QUARANTINE_H

/* From now on, each block that the provider allocates or maps gets pages of its own. */
void quarantine_begin(void);

/* Stops protecting what is freed, which makes the clean-up of a run cheaper. */
void quarantine_relax(void);

/* Checks that the provider has freed every block since the beginning, and takes the pages back. */
void quarantine_end(void);

#endif
