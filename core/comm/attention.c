#include "comm/attention.h"

#include "comm/job.h"

static lk_attendant attendant;
static atomic_bool requested;

void lk_attention_set_attendant(lk_attendant given) { attendant = given; }

void lk_attention_request(void) {
  atomic_store(&requested, true);
  lk_bell_ring(&lk_job()->ranks[lk_job_rank()]);
}

bool lk_attention_is_requested(void) { return atomic_load(&requested); }

void lk_attention_clear(void) { atomic_store(&requested, false); }

lk_status lk_attention_give(void) {
  if (!attendant || !lk_attention_is_requested()) return LK_OK;
  lk_attention_clear();
  return attendant();
}
