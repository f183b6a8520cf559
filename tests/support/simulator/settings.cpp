#include "settings.hpp"

#include "job/rank.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>

namespace sim {
namespace {

long number(const char *variable, long otherwise) {
  const char *text = std::getenv(variable);
  if (!text) return otherwise;
  char *end = nullptr;
  long value = std::strtol(text, &end, 10);
  SIM_REQUIRE(*text && !*end && value >= 0, "%s must be a whole number, got \"%s\"", variable, text);
  return value;
}

Schedule schedule() {
  const char *text = std::getenv("LOCKSTEP_SIM_SCHEDULE");
  std::string_view name = text ? text : "random";
  if (name == "lazy") return Schedule::lazy;
  if (name == "eager") return Schedule::eager;
  SIM_REQUIRE(name == "random", "LOCKSTEP_SIM_SCHEDULE must be lazy, eager or random, got \"%s\"", text);
  return Schedule::random;
}

} // namespace

const Settings &settings() {
  static const char *count_file = std::getenv("LOCKSTEP_SIM_COUNT");
  static const Settings read = {schedule(),
                                number("LOCKSTEP_SIM_SEED", 1),
                                (int)number("LOCKSTEP_SIM_DEVICES", 4),
                                (size_t)number("LOCKSTEP_SIM_MEMORY_MB", count_file ? 80 << 10 : 2048) << 20,
                                number("LOCKSTEP_SIM_TRACE", 0) != 0,
                                number("LOCKSTEP_SIM_BLAS", INT32_MAX),
                                number("LOCKSTEP_SIM_DNN", INT32_MAX),
                                number("LOCKSTEP_SIM_HOPPER", 1) != 0,
                                number("LOCKSTEP_SIM_CRASH", 0),
                                number("LOCKSTEP_SIM_NCCL", 22809),
                                count_file};
  return read;
}

unsigned roll(unsigned bound) {
  static std::mt19937 dice((unsigned)(settings().seed * 1000 + lk_job_rank()));
  return (unsigned)(dice() % bound);
}

void trace(const char *call) {
  if (settings().traces) std::fprintf(stderr, "simulator: %s\n", call);
}

void die(const char *format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  std::fprintf(stderr, "simulator: %s\n", message);
  std::abort();
}

} // namespace sim
