// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Process 1 of a guest. It runs the commands that the host sends over a virtio serial port, one at
 * a time, and sends back their output and wait status. src/vm/agent.rs is the other end.
 *
 * Any failure ends this process, which makes the kernel panic and QEMU exit.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum kind {
	/* From the host. An empty INPUT ends the input. */
	ARGUMENT = 'a',
	VARIABLE = 'v',
	RUN_IN_FOLDER = 'r',
	INPUT = '0',
	/* To the host. */
	READY = 'h',
	OUTPUT = '1',
	ERRORS = '2',
	STATUS = 's',
};

struct header {
	uint32_t kind, length;
};

/* A list that ends in a null pointer, as exec wants it. */
struct strings {
	char **items;
	size_t count;
};

static int port;

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static void receive_bytes(void *bytes, size_t length)
{
	for (size_t done = 0, got; done < length; done += got)
		if (!(got = must(read(port, (char *)bytes + done, length - done), "read")))
			errx(1, "the host has gone");
}

/* Returns the message's content with a zero byte after it, for the caller to free. */
static char *receive_message(struct header *header)
{
	receive_bytes(header, sizeof(*header));
	char *content = calloc(header->length + 1, 1);

	if (!content)
		err(1, "calloc");
	receive_bytes(content, header->length);
	return content;
}

static void send_bytes(const void *bytes, size_t length)
{
	for (size_t done = 0; done < length;)
		done += must(write(port, (const char *)bytes + done, length - done), "write");
}

static void send_message(enum kind kind, const void *content, uint32_t length)
{
	send_bytes(&(struct header){ kind, length }, sizeof(struct header));
	send_bytes(content, length);
}

static void append(struct strings *list, char *item)
{
	list->items = reallocarray(list->items, list->count + 2, sizeof(char *));
	if (!list->items)
		err(1, "realloc");
	list->items[list->count++] = item;
	list->items[list->count] = NULL;
}

static void clear(struct strings *list)
{
	while (list->count)
		free(list->items[--list->count]);
	free(list->items);
	list->items = NULL;
}

/* Starts the command, and puts our ends of its three standard streams in `streams`. */
static pid_t start(const char *folder, char **arguments, char **variables, struct pollfd *streams)
{
	int theirs[3];

	for (int i = 0; i < 3; i++) {
		int ends[2], ours = i == STDIN_FILENO;

		must(pipe2(ends, O_CLOEXEC), "pipe");
		must(fcntl(ends[ours], F_SETFL, O_NONBLOCK), "fcntl");
		streams[i].fd = ends[ours];
		theirs[i] = ends[!ours];
	}
	pid_t child = must(fork(), "fork");

	for (int i = 0; i < 3; i++) {
		if (!child)
			dup2(theirs[i], i);
		close(theirs[i]);
	}
	if (child)
		return child;
	setsid();
	if (chdir(folder))
		err(125, "cannot enter %s in the guest", folder);
	environ = variables;
	execvp(arguments[0], arguments);
	err(errno == ENOENT ? 127 : 126, "cannot run %s", arguments[0]);
}

static void close_stream(struct pollfd *stream)
{
	close(stream->fd);
	stream->fd = -1;
}

/* Passes on what one read gives, and returns whether there was anything. */
static bool forward(struct pollfd *stream, enum kind kind)
{
	char bytes[16384];
	ssize_t length = read(stream->fd, bytes, sizeof(bytes));

	if (length > 0)
		send_message(kind, bytes, length);
	else if (length == 0)
		close_stream(stream);
	return length > 0;
}

static void run(const char *folder, char **arguments, char **variables)
{
	enum { IN, OUT, ERR, HOST, CHILD, COUNT };
	struct pollfd watched[COUNT] = { [OUT].events = POLLIN, [ERR].events = POLLIN, [HOST].fd = port };
	pid_t child = start(folder, arguments, variables, watched);
	struct header input = { 0 };
	char *input_bytes = NULL;
	size_t written = 0;
	int status;

	watched[CHILD] = (struct pollfd){ must(syscall(SYS_pidfd_open, child, 0), "pidfd_open"), POLLIN, 0 };
	while (!watched[CHILD].revents) {
		/* More input is taken only when the command has room for the last. */
		bool input_waits = watched[IN].fd >= 0 && written < input.length;

		watched[IN].events = input_waits ? POLLOUT : 0;
		watched[HOST].events = input_waits ? 0 : POLLIN;
		must(poll(watched, COUNT, -1), "poll");
		if (watched[OUT].revents)
			forward(&watched[OUT], OUTPUT);
		if (watched[ERR].revents)
			forward(&watched[ERR], ERRORS);
		if (watched[IN].revents) {
			ssize_t length = write(watched[IN].fd, input_bytes + written, input.length - written);

			if (length > 0)
				written += length;
			else
				close_stream(&watched[IN]);
		}
		if (watched[HOST].revents) {
			free(input_bytes);
			input_bytes = receive_message(&input);
			written = 0;
			if (!input.length)
				close_stream(&watched[IN]);
		}
	}
	must(waitpid(child, &status, 0), "waitpid");
	/* What the command left running in this guest would hold on to the device. */
	kill(-1, SIGKILL);
	while (wait(NULL) > 0)
		;
	while (forward(&watched[OUT], OUTPUT) || forward(&watched[ERR], ERRORS))
		;
	for (int i = 0; i < COUNT; i++)
		if (i != HOST)
			close(watched[i].fd);
	free(input_bytes);
	send_message(STATUS, &status, sizeof(status));
}

int main(void)
{
	struct strings arguments = { 0 }, variables = { 0 };
	glob_t ports;

	/* Anywhere else, it would kill all of its user's processes. Process 1 also gets no SIGPIPE. */
	if (getpid() != 1)
		errx(2, "this program is only for a guest's process 1");
	while (glob("/dev/vport*", 0, NULL, &ports))
		usleep(1000);
	port = must(open(ports.gl_pathv[0], O_RDWR | O_CLOEXEC), ports.gl_pathv[0]);
	/* A write waits until the port is connected, so a read after it cannot end early. */
	send_message(READY, NULL, 0);
	for (;;) {
		struct header header;
		char *content = receive_message(&header);

		if (header.kind == ARGUMENT || header.kind == VARIABLE) {
			append(header.kind == ARGUMENT ? &arguments : &variables, content);
			continue;
		}
		/* Anything else is input that the last command did not wait for. */
		if (header.kind == RUN_IN_FOLDER) {
			run(content, arguments.items, variables.items);
			clear(&arguments);
			clear(&variables);
		}
		free(content);
	}
}
