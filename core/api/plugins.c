/* Users' plug-ins, and the kernels that they define. Those have a list of their own, so that none can take
 * the place of a built-in kernel, whose arguments are not public. */
#include "api/api.h"

#include "api/plugin_loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

typedef struct defined_kernel {
  char *name;
  lk_device_type type;
  lk_dtype dtype;
  lk_api_kernel_function run;
} defined_kernel;

static defined_kernel *kernels;
static size_t kernel_count, kernel_capacity;

static const defined_kernel *find_kernel(const char *name, lk_device_type type, lk_dtype dtype) {
  for (size_t i = 0; i < kernel_count; i++) {
    if (kernels[i].type == type && kernels[i].dtype == dtype && strcmp(kernels[i].name, name) == 0)
      return &kernels[i];
  }
  return NULL;
}

static lk_status parse_device_type(const char *name, lk_device_type *out) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    *out = (lk_device_type)type;
    if (strcmp(name, lk_device_type_name(*out)) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT, "a kernel's device type must be \"cpu\" or \"cuda\", got \"%s\"", name);
}

lk_api_status lk_api_kernel_define(const char *name, const char *device_type, lk_api_dtype dtype,
                                   lk_api_kernel_function run) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(name);
  LK_REQUIRE_GIVEN(device_type);
  LK_REQUIRE_GIVEN(run);
  defined_kernel kernel = {.run = run};
  LK_TRY(parse_device_type(device_type, &kernel.type));
  LK_TRY(lk_import_dtype(dtype, &kernel.dtype));
  LK_REQUIRE(!find_kernel(name, kernel.type, kernel.dtype), "kernel %s is already defined for %s on %s", name,
             lk_dtype_name(kernel.dtype), device_type);
  LK_TRY(LK_RESERVE(kernels, kernel_capacity, kernel_count + 1));
  LK_TRY(lk_heap_copy_string(name, &kernel.name));
  kernels[kernel_count++] = kernel;
  return LK_OK;
}

lk_api_status lk_api_kernel_launch(const char *name, lk_device *device, lk_api_dtype dtype,
                                   const void *arguments) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(name);
  LK_REQUIRE_GIVEN(device);
  lk_dtype own_dtype;
  LK_TRY(lk_import_dtype(dtype, &own_dtype));
  const defined_kernel *kernel = find_kernel(name, device->table->type, own_dtype);
  LK_REQUIRE(kernel, "kernel %s is not defined for %s on %s", name, lk_dtype_name(own_dtype),
             lk_device_type_name(device->table->type));
  return lk_import_status(kernel->run(device, arguments));
}

/* Plug-ins */

typedef struct loaded_plugin {
  void *library;
  lk_op_range ops;
} loaded_plugin;

static loaded_plugin *plugins;
static size_t plugin_count, plugin_capacity;

/* The plug-ins that it has loaded in turn are forgotten with it, since their ops are. */
static lk_status start(void *library, lk_op_range *defined) {
  lk_api_status (*init)(void) = NULL;
  *(void **)&init = dlsym(library, "lk_plugin_init");
  LK_REQUIRE(init, "it has no function lk_plugin_init");
  int first = lk_registry_count();
  size_t kernels_before = kernel_count, place = plugin_count;
  LK_TRY(LK_RESERVE(plugins, plugin_capacity, place + 1));
  plugins[plugin_count++] = (loaded_plugin){library};
  lk_status status = lk_import_status(init());
  if (status == LK_OK) {
    *defined = plugins[place].ops = (lk_op_range){first, lk_registry_count() - first};
    return LK_OK;
  }
  lk_registry_truncate(first);
  while (kernel_count > kernels_before) free(kernels[--kernel_count].name);
  plugin_count = place;
  return status;
}

static lk_status load(const char *path, lk_op_range *defined) {
  /* Given a bare file name, dlopen would search the system's folders and not the current one. */
  LK_AUTO_FREE char *whole_path = realpath(path, NULL);
  if (!whole_path) return LK_FAIL(LK_ERROR_IO, "%s", strerror(errno));
  void *library = dlopen(whole_path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return LK_FAIL(LK_ERROR_IO, "%s", dlerror());
  for (size_t i = 0; i < plugin_count; i++) {
    if (plugins[i].library != library) continue;
    *defined = plugins[i].ops;
    return LK_OK;
  }
  return start(library, defined);
}

lk_status lk_op_plugin_load(const char *path, lk_op_range *defined) {
  LK_ENTER();
  lk_status status = load(path, defined);
  if (status != LK_OK) lk_error_prefix("cannot load the plug-in %s", path);
  return status;
}

lk_api_status lk_api_plugin_load(const char *path) {
  LK_REQUIRE_GIVEN(path);
  return lk_op_plugin_load(path, &(lk_op_range){0});
}
