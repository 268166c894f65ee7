/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* A guest's commands run as root, and the host's may not, so cases drop privileges to get the same answers. */
#ifndef PRIVILEGE_H
#define PRIVILEGE_H

#include <linux/capability.h>
#include <sys/syscall.h>

#include "rig.h"

static inline void drop_privileges(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };

	CHECK_OK(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){ 0 }));
}

#endif
