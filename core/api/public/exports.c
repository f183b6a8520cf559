/* The whole of liblockstep.so. Each function of lockstep.h is an indirect function, which the loader resolves
 * to its implementation in the runtime, so a call does not pass through this library at all. */
#include "lockstep.h"

#define FORWARD(name)                                                                                \
  extern __typeof__(lk_##name) lk_api_##name;                                                        \
  __attribute__((used)) static __typeof__(lk_##name) *resolve_##name(void) { return lk_api_##name; } \
  __typeof__(lk_##name) lk_##name __attribute__((ifunc("resolve_" #name)));

#include <lockstep_functions.def>
