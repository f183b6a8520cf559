/* The traffic of a kernel is the bytes of device memory that its contract has it read, plus those that it has
 * it write. Each element counts once in each direction, however often the kernel's threads come back to it.
 */
#pragma once

#include "tensor/dtype.h"

namespace sim {

constexpr int64_t unknown_traffic = -1;

/* Products, convolutions and attention are bound by arithmetic, and their traffic is not known. Neither is
 * that of a kernel for which traffic.cpp has no rule. */
int64_t traffic_of(const char *kernel, lk_dtype dtype, const void *arguments);

} // namespace sim
