/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Notes for `footprint.rs`, which reads them among the system calls that strace records. Linking
 * `note.c` also notes each handler that any library registers for fork, exit or a thread's end.
 */
#ifndef NOTE_H
#define NOTE_H

/* What follows belongs to this step. After an empty name, it belongs to none. */
void note_step(const char *name);
/* The current step took this much of something. */
void note_taken(const char *what, long amount);

#endif
