/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The transcript: on standard output, a line for each call ("> ") and for each thing observed. */
#ifndef RECORD_H
#define RECORD_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

extern uint64_t calls_made;

void start_recording(void);
/* Adds one observation to the transcript. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void note_bytes(const char *label, const void *bytes, size_t length);
/* Records which of the pointers from `first` to `last` are not NULL. */
void note_pointers(const char *label, const void *first, const void *last);

void announce(const char *text);
long note_status(long status);
void *note_object(void *object);

/* These make and record a call that returns a number, an object or nothing. */
#define STATUS(call) (announce(#call), note_status(call))
#define OBJECT(call) (announce(#call), (__typeof__(call))note_object(call))
#define CALL(call) (announce(#call), call)

/* Counts a situation that the generator is meant to reach. The short run fails if a count is 0. */
struct tally {
	const char *name;
	uint64_t count;
};

#define TALLY_IF(condition, label)                                                          \
	do {                                                                                \
		static struct tally tally_ __attribute__((section("tallies"), used)) = {    \
			.name = label                                                       \
		};                                                                          \
		tally_.count += !!(condition);                                              \
	} while (0)
#define TALLY(label) TALLY_IF(1, label)

void note_tallies(void);

/* Records every command and mapping. */
void record_kernel(void);

#endif
