// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * Prints the file of the provider that serves the first device. With -DCALLS_EFADV it is linked with libefa and calls
 * it, as libfabric does. With -DNEWEST_SYMBOL it also needs the newest symbol version of that library.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include <infiniband/efadv.h>

#define TRY(succeeds) ((succeeds) ? (void)0 : (perror(#succeeds), exit(1)))

#ifdef NEWEST_SYMBOL
__typeof__(efadv_create_comp_cntr) *volatile newest_symbol = efadv_create_comp_cntr;
#endif

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	Dl_info provider;
	char *file;

	TRY(devices && devices[0] && (context = ibv_open_device(devices[0])));
#ifdef CALLS_EFADV
	struct efadv_device_attr attr = { 0 };

	TRY(!(errno = efadv_query_device(context, &attr, sizeof(attr))) && attr.max_sq_wr);
#endif
	TRY(dladdr((void *)context->ops.req_notify_cq, &provider) && (file = realpath(provider.dli_fname, NULL)));
	puts(file);
	free(file);
	return 0;
}
