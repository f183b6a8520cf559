#include "device/capturing.h"

lk_capturing_state lk_capturing;

void lk_capture_release_communicator(const void *communicator) {
  if (lk_capturing.observer) lk_capturing.observer->communicator_closing(communicator);
}

lk_status lk_capture_refuse(const char *deed) {
  LK_REQUIRE(!lk_is_capturing(), "a captured function cannot %s", deed);
  return LK_OK;
}

lk_status lk_capture_interrupt(const char *reason) {
  return lk_is_capturing() ? lk_capturing.observer->interrupt(reason) : LK_OK;
}
