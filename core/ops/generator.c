#include "ops/generator.h"

#include "autograd/in_place.h"
#include "tensor/claim.h"

lk_status lk_generator_open(lk_tensor *state, lk_explicit_generator *out) {
  LK_REQUIRE(state->dtype == LK_INT64 && state->numel == 2 && lk_tensor_is_contiguous(state) &&
                 state->storage->device == lk_device_cpu(),
             "a generator's state is a contiguous int64 tensor on the CPU that holds a seed and a position");
  bool recorded = false;
  LK_TRY(lk_claims_check_write(state));
  LK_TRY(lk_in_place_check(state, NULL, 0, &recorded));
  state->storage->version++;
  *out = (lk_explicit_generator){lk_tensor_data(state), state};
  return LK_OK;
}
