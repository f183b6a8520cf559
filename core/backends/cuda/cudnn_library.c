#ifdef LK_HAVE_CUDNN
#include "backends/cuda/cudnn_library.h"

#include <dlfcn.h>
#define QUOTED(word) #word
#define TEXT_OF(macro) QUOTED(macro)

lk_status lk_cudnn_load(const lk_cudnn_library **out) {
  static lk_cudnn_library library;
  static const lk_cudnn_library *loaded;
  if ((*out = loaded)) return LK_OK;

  /* scripts/lib/nvidia.sh reads this name from the plug-in. */
  const char *file = "libcudnn.so." TEXT_OF(CUDNN_MAJOR);
  void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    return LK_FAIL(
        LK_ERROR_DEVICE,
        "convolution on a GPU needs cuDNN %d; install it, or add its folder to LD_LIBRARY_PATH (%s)",
        CUDNN_MAJOR, dlerror());
  }
#define FIND(name)                                \
  *(void **)&library.name = dlsym(handle, #name); \
  if (!library.name) return LK_FAIL(LK_ERROR_DEVICE, "%s has no function %s", file, #name);
  LK_CUDNN_FUNCTIONS(FIND)
  *out = loaded = &library;
  return LK_OK;
}

#endif
