/* Loads a user's plug-in, which defines ops through lockstep.h. Back ends are loaded by device/plugin.h. */
#pragma once

#include "ops/registry.h"

/* `defined` is the plug-in's ops. Loading it again changes nothing, and gives the same ones. */
lk_status lk_op_plugin_load(const char *path, lk_op_range *defined);
