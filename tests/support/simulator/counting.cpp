#include "counting.hpp"

#include "backends/cuda/self_check.h"
#include "device/kernel.h"
#include "job/rank.h"
#include "settings.hpp"
#include "traffic.hpp"

#include <array>
#include <cstdio>
#include <fcntl.h>
#include <utility>

namespace sim::counting {
namespace {

const char *current_name;
int64_t uncarried_bytes;

/* A kernel function has no argument that says which entry it is, so each entry gets a wrapper of its own. */
constexpr size_t most_kernels = 1024;
const lk_kernel_entry *const *real_entries;

__attribute__((noinline)) lk_status run_labelled(size_t index, lk_device *device, const void *arguments) {
  const lk_kernel_entry &entry = *real_entries[index];
  Label label(entry.name, traffic_of(entry.name, (lk_dtype)entry.dtype, arguments));
  return entry.run(device, arguments);
}

template <size_t... index>
constexpr std::array<lk_kernel_function, most_kernels> make_wrappers(std::index_sequence<index...>) {
  return {[](lk_device *device, const void *arguments) { return run_labelled(index, device, arguments); }...};
}

} // namespace

bool is_on() { return settings().count_file; }

void note(const char *name, int64_t bytes) {
  if (!is_on() || lk_job_rank() != 0) return;
  static const int file = open(settings().count_file, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  SIM_REQUIRE(file >= 0 && dprintf(file, "%s %lld\n", name, (long long)bytes) > 0,
              "cannot write to %s, which LOCKSTEP_SIM_COUNT names", settings().count_file);
}

Label::Label(const char *name, int64_t bytes) : is_outermost(!current_name) {
  if (!is_outermost) return;
  current_name = name;
  uncarried_bytes = bytes;
}

Label::~Label() {
  if (is_outermost) current_name = nullptr;
}

std::function<void()> stand_in() {
  if (!current_name) return [] { note("unlabelled", unknown_traffic); };
  return [name = current_name, bytes = std::exchange(uncarried_bytes, 0)] { note(name, bytes); };
}

} // namespace sim::counting

/* The linker sends the plug-in's calls of two functions to these wrappers. */
extern "C" decltype(lk_cuda_compare) real_compare __asm__("__real_lk_cuda_compare");
extern "C" decltype(lk_cuda_compare) counting_compare __asm__("__wrap_lk_cuda_compare");
extern "C" decltype(lk_kernel_register) real_register __asm__("__real_lk_kernel_register");
extern "C" decltype(lk_kernel_register) counting_register __asm__("__wrap_lk_kernel_register");

/* No result is computed, so a self-check finds no difference, and the fast paths are the ones counted. */
lk_status counting_compare(lk_tensor *plain, lk_tensor *fast, double *error) {
  return sim::counting::is_on() ? LK_OK : real_compare(plain, fast, error);
}

void counting_register(lk_device_type type, const lk_kernel_entry *const *first,
                       const lk_kernel_entry *const *end) {
  using namespace sim::counting;
  if (!is_on()) return real_register(type, first, end);
  static constexpr auto wrappers = make_wrappers(std::make_index_sequence<most_kernels>());
  static lk_kernel_entry entries[most_kernels];
  static const lk_kernel_entry *list[most_kernels];
  auto count = (size_t)(end - first);
  SIM_REQUIRE(count <= most_kernels, "there are %zu kernels; raise most_kernels in counting.cpp", count);
  real_entries = first;
  for (size_t i = 0; i < count; i++) {
    entries[i] = {first[i]->name, first[i]->dtype, wrappers[i]};
    list[i] = &entries[i];
  }
  real_register(type, list, list + count);
}
