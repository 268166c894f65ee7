// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
#include "record.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdio_ext.h>

#include "mappings.h"
#include "tap.h"

uint64_t calls_made;

void start_recording(void)
{
	static char buffer[1 << 16];

	setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
	__fsetlocking(stdout, FSETLOCKING_BYCALLER);
}

void note(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar_unlocked('\n');
}

void note_bytes(const char *label, const void *bytes, size_t length)
{
	static const char digits[] = "0123456789abcdef";

	fputs_unlocked(label, stdout);
	for (size_t i = 0; i < length; i++) {
		uint8_t byte = ((const uint8_t *)bytes)[i];

		if (i % 8 == 0)
			putchar_unlocked(' ');
		putchar_unlocked(digits[byte >> 4]);
		putchar_unlocked(digits[byte & 15]);
	}
	putchar_unlocked('\n');
}

void note_pointers(const char *label, const void *first, const void *last)
{
	printf("%s ", label);
	for (void *const *pointer = first; pointer <= (void *const *)last; pointer++)
		putchar_unlocked(*pointer ? '1' : '0');
	putchar_unlocked('\n');
}

void announce(const char *text)
{
	calls_made++;
	fputs_unlocked("> ", stdout);
	fputs_unlocked(text, stdout);
	putchar_unlocked('\n');
	errno = 0;
}

long note_status(long status)
{
	if (status || errno)
		note("returns %ld errno %d", status, errno);
	return status;
}

void *note_object(void *object)
{
	note("returns %s errno %d", object ? "object" : "NULL", errno);
	note("exist: %ld objects, %zu bytes mapped", tap.kernel_objects, mappings.bytes);
	return object;
}

void note_tallies(void)
{
	extern struct tally __start_tallies[], __stop_tallies[];

	for (struct tally *tally = __start_tallies; tally < __stop_tallies; tally++)
		note("tally %" PRIu64 " %s", tally->count, tally->name);
}
