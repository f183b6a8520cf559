/* This is the kernel registry. A back end lists its kernels by name and dtype. An op holds an lk_kernel,
 * which looks its name up once for each device type.
 *
 * A kernel's contract is the struct of its arguments and the comment on it. Most contracts are in kernels/,
 * so that back ends need not include the ops. A kernel may assume all that its contract says, because the op
 * has checked it. */
#pragma once

#include "device/table.h"

LK_BEGIN_C

enum { LK_KERNEL_DTYPES = 8 };

/* A kernel queues work on the device's compute stream. `arguments` lives only for the call. */
typedef lk_status (*lk_kernel_function)(lk_device *device, const void *arguments);

typedef struct lk_kernel_entry {
  const char *name;
  int dtype;
  lk_kernel_function run;
} lk_kernel_entry;

/* Adds a kernel to the list of the shared object that is being built. */
#define LK_KERNEL(name, dtype, function) \
  LK_KERNEL_AS(LK_JOIN(kernel_entry_, __COUNTER__), name, dtype, function)
#define LK_KERNEL_AS(entry, name, dtype, function)              \
  static const lk_kernel_entry entry = {name, dtype, function}; \
  LK_ENLIST(lk_kernels, lk_kernel_entry, &(entry))

/* A back end hands over that list: LK_LIST(lk_kernels, lk_kernel_entry, first, end). */
void lk_kernel_register(lk_device_type type, const lk_kernel_entry *const *first,
                        const lk_kernel_entry *const *end);
/* Returns the entries of that list in turn, then NULL. */
const lk_kernel_entry *lk_kernel_registered(lk_device_type type, size_t index);

typedef struct lk_kernel {
  const char *name;
  bool resolved[LK_DEVICE_TYPE_COUNT];
  lk_kernel_function run[LK_DEVICE_TYPE_COUNT][LK_KERNEL_DTYPES];
} lk_kernel;

/* Returns NULL when the device has no such kernel for the dtype. */
lk_kernel_function lk_kernel_find(lk_kernel *kernel, const lk_device *device, int dtype);

LK_END_C
