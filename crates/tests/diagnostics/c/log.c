/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
#include "log.h"

#include <stdarg.h>

static const char *device_name;

void note_device(struct ibv_context *context)
{
	device_name = context->device->name;
}

struct rig make_rig(void)
{
	struct rig rig = RIG(.depth = 16, .cq_depth = 64);

	note_device(rig.context);
	QUIET();
	return rig;
}

int log_level(void)
{
	return atoi(MUST(getenv("EFA_TEST_LOG_LEVEL")));
}

char *next_line(void)
{
	static FILE *log;
	static char text[1024];

	if (!log)
		log = MUST(fopen(MUST(getenv("EFA_TEST_LOG_FILE")), "r"));
	/* Nothing is flushed here: a line must be in the file as soon as its call returns. */
	clearerr(log);
	if (!fgets(text, sizeof(text), log))
		return NULL;
	*MUST(strchr(text, '\n')) = '\0';
	return text;
}

void quiet_at(const char *file, int line)
{
	const char *text = next_line();

	if (text)
		fail_at(file, line, "unexpected in the log: %s", text);
}

void logged_at(const char *file, int line, int level, const char *format, ...)
{
	char expected[1024];
	int prefix = snprintf(expected, sizeof(expected), "%s: ", device_name);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(expected + prefix, sizeof(expected) - prefix, format, arguments);
	va_end(arguments);
	if (log_level() >= level) {
		const char *text = next_line();

		if (!text || strcmp(text, expected))
			fail_at(file, line, "\n  expected: %s\n  logged:   %s", expected,
				text ? text : "nothing");
	}
	quiet_at(file, line);
}

void logged_with_at(const char *file, int line, const char *part)
{
	if (log_level()) {
		const char *text = next_line();

		if (!text || !strstr(text, part))
			fail_at(file, line, "\n  expected a line with: %s\n  logged: %s", part, text ? text : "nothing");
	}
	quiet_at(file, line);
}
