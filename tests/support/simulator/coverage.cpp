#include "coverage.hpp"

#include "settings.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fcntl.h>
#include <map>
#include <string>
#include <unistd.h>

/* The linker defines these. Between the last two are the addresses that __global__ asks for in language.hpp,
 * each of which is at a kernel's start or just after it. */
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start,
    *const __start___patchable_function_entries[], *const __stop___patchable_function_entries[];

namespace sim {
namespace {

std::string line_of(const char *kernel) {
  char line[32];
  std::snprintf(line, sizeof line, "%#zx\n", (size_t)((uintptr_t)kernel - (uintptr_t)&__ehdr_start));
  return line;
}

/* One write appends the whole text, so processes need no lock. A test may have used up the descriptors, and
 * the caller then tries again at the next launch. */
bool append(const std::string &path, const std::string &text, int flags) {
  int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | flags, 0666);
  if (file < 0) return false;
  bool written = write(file, text.data(), text.size()) == (ssize_t)text.size();
  close(file);
  return written;
}

std::map<const char *, bool> &list_kernels(const std::string &folder) {
  auto &has_run = *new std::map<const char *, bool>;
  std::string lines;
  std::for_each(__start___patchable_function_entries, __stop___patchable_function_entries,
                [&](const char *kernel) {
                  if (kernel && has_run.emplace(kernel, false).second) lines += line_of(kernel);
                });
  append(folder + "/all", lines, O_EXCL);
  return has_run;
}

} // namespace

void note_kernel_ran(const void *kernel) {
  static const char *const folder = std::getenv("LOCKSTEP_SIM_COVERAGE");
  if (!folder) return;
  static auto &has_run = list_kernels(folder);
  constexpr ptrdiff_t longest_preamble = 8;
  auto entry = has_run.lower_bound(static_cast<const char *>(kernel));
  SIM_REQUIRE(entry != has_run.end() && entry->first - static_cast<const char *>(kernel) <= longest_preamble,
              "a function that is not __global__ was launched");
  if (!entry->second) entry->second = append(std::string(folder) + "/ran", line_of(entry->first), 0);
}

} // namespace sim
