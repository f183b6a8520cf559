#include "device/plugin.h"

#include "backends/cuda/context.h"
#include "backends/nccl/transport.h"

LK_LIST(lk_kernels, lk_kernel_entry, first_kernel, end_of_kernels);

lk_status lk_plugin_start_v3(void) {
  lk_device_register(&lk_cuda_table);
  lk_kernel_register(LK_DEVICE_CUDA, first_kernel, end_of_kernels);
#ifdef LK_HAVE_NCCL
  lk_transport_register(&lk_nccl_transport);
#endif
  return LK_OK;
}
