/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A library with as much static thread-local storage as jemalloc 5.3 has. */
static __thread __attribute__((tls_model("initial-exec"))) char storage[2632];

char *thread_storage(void)
{
	return storage;
}
