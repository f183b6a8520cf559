#include "base/generator.h"

#include "base/scope.h"

#include <stddef.h>

static lk_generator generator;

lk_generator lk_generator_state(void) { return generator; }

void lk_generator_set_state(lk_generator state) { generator = state; }

/* The seed is scrambled, since scripts seed their ranks with neighbouring numbers. The result is the common
 * stream's last block, which no run reaches. */
static uint64_t seed_before_substreams(const lk_generator *state) {
  return lk_random_half(lk_random_block_at((lk_random){.seed = state->common.seed}, UINT64_MAX), 0);
}

lk_random lk_generator_stream(const lk_generator *state, uint64_t substream) {
  return substream == 0 ? state->common
                        : (lk_random){seed_before_substreams(state) + substream, state->substream_position};
}

uint64_t lk_generator_substream_of(const lk_generator *state, lk_random stream) {
  return stream.seed == state->common.seed ? 0 : stream.seed - seed_before_substreams(state);
}

lk_random lk_random_state(void) { return generator.common; }

void lk_random_set_state(lk_random state) {
  generator = (lk_generator){.common = state, .substream_position = state.position};
}

const char lk_generator_scope_key;

const lk_explicit_generator *lk_generator_explicit(void) {
  const lk_scope *scope = lk_scope_find(&lk_generator_scope_key);
  return scope ? (const lk_explicit_generator *)scope->value : NULL; // NOLINT(performance-no-int-to-ptr)
}

lk_random lk_random_take(uint64_t blocks) {
  const lk_explicit_generator *chosen = lk_generator_explicit();
  if (chosen) {
    lk_random start = *chosen->stream;
    chosen->stream->position += blocks;
    return start;
  }
  lk_random taken = lk_generator_stream(&generator, generator.substream);
  *(generator.substream == 0 ? &generator.common.position : &generator.substream_position) += blocks;
  return taken;
}
