/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Preloaded into stock programs that listen on every interface and have no option not to. */
#include <dlfcn.h>
#include <netinet/in.h>
#include <string.h>

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	int (*next)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
	sa_family_t family = address.__sockaddr__->sa_family;

	if (family == AF_INET && address.__sockaddr_in__->sin_addr.s_addr == htonl(INADDR_ANY)) {
		struct sockaddr_in loopback = *address.__sockaddr_in__;

		loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		return next(fd, &loopback, sizeof(loopback));
	}
	if (family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.__sockaddr_in6__->sin6_addr)) {
		struct sockaddr_in6 loopback = *address.__sockaddr_in6__;

		/* ::ffff:127.0.0.1, so that a client of 127.0.0.1 still gets through. */
		memcpy(&loopback.sin6_addr.s6_addr[10], "\xff\xff\x7f\0\0\1", 6);
		return next(fd, &loopback, sizeof(loopback));
	}
	return next(fd, address.__sockaddr__, length);
}
