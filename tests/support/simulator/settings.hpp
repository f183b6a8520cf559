/* The simulator's environment variables, its dice and its voice. */
#pragma once

#include "base/macros.h"

#include <cstddef>
#include <cstdint>

namespace sim {

enum class Schedule {
  lazy,   /* work runs only when the host waits for it, and whatever it depends on runs first */
  eager,  /* work runs as soon as it can */
  random, /* lazy, with bursts of work on any stream */
};

struct Settings {
  Schedule schedule;   /* LOCKSTEP_SIM_SCHEDULE */
  long seed;           /* LOCKSTEP_SIM_SEED */
  int devices;         /* LOCKSTEP_SIM_DEVICES */
  size_t device_bytes; /* LOCKSTEP_SIM_MEMORY_MB */
  bool traces;         /* LOCKSTEP_SIM_TRACE */
  long most_rows;      /* LOCKSTEP_SIM_BLAS: cuBLASLt's heuristic finds nothing for a result with more rows */
  long most_images;    /* LOCKSTEP_SIM_DNN: cuDNN declines a larger batch */
  bool has_warpgroups; /* LOCKSTEP_SIM_HOPPER: with 0, the card has only the products of single warps */
  long crashing_kernel;   /* LOCKSTEP_SIM_CRASH: which kernel, from 1, hits an illegal address */
  long nccl_version;      /* LOCKSTEP_SIM_NCCL: as ncclGetVersion gives it, such as 22602 for 2.26.2 */
  const char *count_file; /* LOCKSTEP_SIM_COUNT: see counting.hpp */
};

const Settings &settings();

/* A number below `bound`, from a stream that the seed and the rank determine. */
unsigned roll(unsigned bound);

/* Notes a costly or final call on stderr, when tracing. */
void trace(const char *call);

/* Ends the process, for a misuse that on a GPU would be silent or undefined. */
[[noreturn]] void die(const char *format, ...) LK_PRINTF(1, 2);

} // namespace sim

#define SIM_REQUIRE(condition, ...) ((condition) ? (void)0 : sim::die(__VA_ARGS__))
