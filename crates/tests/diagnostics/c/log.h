/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Reads the log that this process writes, so that each call stands beside the line that it gives. */
#ifndef LOG_H
#define LOG_H

#include "rig.h"

/* Notes the name with which each line must start. */
void note_device(struct ibv_context *context);
/* Makes a rig of depth 16, and checks that doing so logs nothing. */
struct rig make_rig(void);

/* The level at which the runner expects libibverbs to log; 0 if not at all. */
int log_level(void);
/* The next line without its newline, valid until the next call; NULL if there is none. */
char *next_line(void);

void logged_at(const char *file, int line, int level, const char *format, ...)
	__attribute__((format(printf, 4, 5)));
void logged_with_at(const char *file, int line, const char *part);
void quiet_at(const char *file, int line);

/* Exactly this line is new, after the device's name. Below `level`, none is. */
#define LOGGED_AT(level, ...) logged_at(__FILE__, __LINE__, level, __VA_ARGS__)
#define LOGGED(...) LOGGED_AT(1, __VA_ARGS__)
/* One line is new, and it contains `part`. With the log off, none is. */
#define LOGGED_WITH(part) logged_with_at(__FILE__, __LINE__, part)
/* No line is new. */
#define QUIET() quiet_at(__FILE__, __LINE__)

#define INVALID " [Invalid argument]"
#define UNSUPPORTED " [Operation not supported]"

#endif
