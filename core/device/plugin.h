/* Back ends that are loaded on first use. They lie beside liblockstep.so and link it. */
#pragma once

#include "base/status.h"

LK_BEGIN_C

/* A plug-in's only export. It registers the plug-in's tables and kernels. The version in its name rises with
 * any change to those tables or to a kernel's arguments. */
lk_status lk_plugin_start_v2(void);
#define LK_PLUGIN_ENTRY_NAME "lk_plugin_start_v2"

/* LOCKSTEP_CUDA_PLUGIN names another file to load, whether or not there is a driver. */
lk_status lk_plugin_load_cuda(void);
/* Replaces shared memory as the transport of CPU tensors. */
lk_status lk_plugin_load_gloo(void);

LK_END_C
