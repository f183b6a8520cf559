/* On a CPU device all work completes at once, so streams and events hold nothing. */
#include "backends/cpu/cpu.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

enum { HUGE_PAGE = 2 << 20, LEAST_PARALLEL_COST = 1 << 16 };

LK_LIST(lk_kernels, lk_kernel_entry, first_kernel, end_of_kernels);

int lk_cpu_threads_for(int64_t cost) {
  return cost < LEAST_PARALLEL_COST || omp_in_parallel() ? 1 : lk_thread_count();
}

void lk_cpu_parallel(int64_t count, int64_t cost, lk_cpu_range body, const void *context) {
  if (count < 2 || lk_cpu_threads_for(cost) == 1) {
    body(context, 0, count);
    return;
  }
#pragma omp parallel
  {
    int64_t share = LK_CEIL_DIV(count, omp_get_num_threads()), first = share * omp_get_thread_num();
    if (first < count) body(context, first, LK_MIN(first + share, count));
  }
}

static lk_status count_devices(int *count) {
  *count = LK_MAX_DEVICES;
  return LK_OK;
}

/* Linux would promise more than it has, and kill the process once the pages were touched. */
static lk_status open_device(lk_device *device) {
  struct sysinfo machine;
  if (sysinfo(&machine) == 0)
    device->capacity = (size_t)(machine.totalram + machine.totalswap) * machine.mem_unit;
  return LK_OK;
}

/* Linux fills the address space downwards from the libraries. Places far below them, and as far from each
 * other as the machine's memory is large, therefore have room to grow. Linux puts a mapping elsewhere if its
 * place is taken, and after the last place that has to do. */
static void *map_with_room(size_t bytes, size_t room) {
  enum { PLACES = 2 * LK_MAX_DEVICES };
  uintptr_t place = (uintptr_t)first_kernel;
  for (int tried = 0;; tried++) {
    place = tried < PLACES && place / 2 > room ? (place - room) / HUGE_PAGE * HUGE_PAGE : 0;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): mmap takes a place as a pointer */
    void *data = mmap((void *)place, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED || place == 0 || (uintptr_t)data == place) return data;
    munmap(data, bytes);
  }
}

/* Regions bypass malloc, which would keep them in a second cache behind ours. */
static lk_status allocate(lk_device *device, size_t bytes, void **out) {
  *out = map_with_room(bytes, device->capacity);
  if (*out == MAP_FAILED) return LK_ERROR_MEMORY;
  madvise(*out, bytes, MADV_HUGEPAGE);
  return LK_OK;
}

static bool release(lk_device *device, void *data, size_t bytes) {
  (void)device;
  munmap(data, bytes);
  return true;
}

static lk_status extend(lk_device *device, void *data, size_t bytes, size_t new_bytes) {
  (void)device;
  return mremap(data, bytes, new_bytes, 0) == MAP_FAILED ? LK_ERROR_MEMORY : LK_OK;
}

static void discard(lk_device *device, void *data, size_t bytes) {
  (void)device;
  madvise(data, bytes, MADV_DONTNEED);
}

static lk_status stream_create(lk_device *device, bool urgent, lk_stream **out) {
  (void)device, (void)urgent;
  *out = NULL;
  return LK_OK;
}

static lk_status stream_wait(lk_device *device, lk_stream *stream, lk_event *event) {
  (void)device, (void)stream, (void)event;
  return LK_OK;
}

static lk_status event_create(lk_device *device, lk_event **out) {
  (void)device;
  *out = NULL;
  return LK_OK;
}

static void event_destroy(lk_device *device, lk_event *event) { (void)device, (void)event; }

static lk_status event_record(lk_device *device, lk_event *event, lk_stream *stream) {
  (void)device, (void)event, (void)stream;
  return LK_OK;
}

static lk_status event_query(lk_device *device, lk_event *event, bool *passed) {
  (void)device, (void)event;
  *passed = true;
  return LK_OK;
}

static lk_status copy_bytes(lk_device *device, void *to, const void *from, size_t bytes) {
  (void)device;
  memmove(to, from, bytes);
  return LK_OK;
}

void lk_cpu_register(void) {
  static const lk_device_table table = {.type = LK_DEVICE_CPU,
                                        .host_memory = true,
                                        .count = count_devices,
                                        .open = open_device,
                                        .allocate = allocate,
                                        .release = release,
                                        .extend = extend,
                                        .discard = discard,
                                        .stream_create = stream_create,
                                        .stream_wait = stream_wait,
                                        .event_create = event_create,
                                        .event_destroy = event_destroy,
                                        .event_record = event_record,
                                        .event_query = event_query,
                                        .event_peek = event_query,
                                        .upload = copy_bytes,
                                        .download = copy_bytes};
  lk_device_register(&table);
  lk_kernel_register(LK_DEVICE_CPU, first_kernel, end_of_kernels);
}
