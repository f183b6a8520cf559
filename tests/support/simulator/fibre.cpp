/* swapcontext makes a system call for the signal mask on every switch. So ucontext only gives a fibre its
 * stack, and later switches use the compiler's own jump, which moves three words. */
#include "fibre.hpp"

#include "settings.hpp"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

constexpr size_t stack_bytes = is_sanitized ? 512 << 10 : 64 << 10, cache_line = 64;

/* Before a call that does not return, AddressSanitizer would clear the red zones of the whole stack, although
 * the frames there go on later. */
#define SWITCHES __attribute__((noinline, no_sanitize("address")))

/* The jump may not be in the function that set its place. */
[[noreturn]] SWITCHES void jump(void **place) { __builtin_longjmp(place, 1); }

Fibre *starting;

} // namespace

/* AddressSanitizer must know which stack is in use, to check its variables and to unwind it. */
void Fibre::leave(Side &from, const Side &to) {
  if constexpr (is_sanitized) __sanitizer_start_switch_fiber(&from.fake_stack, to.stack, to.stack_bytes);
}

void Fibre::arrive(Side &from, const Side &at) {
  if constexpr (is_sanitized) __sanitizer_finish_switch_fiber(at.fake_stack, &from.stack, &from.stack_bytes);
}

void Fibre::enter() {
  arrive(starting->outside_, starting->inside_);
  starting->main_();
}

SWITCHES void Fibre::start() {
  static size_t made;
  started_ = true;
  void *stack =
      mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  ucontext_t context;
  SIM_REQUIRE(stack != MAP_FAILED && getcontext(&context) == 0, "cannot make a fibre");
  context.uc_stack.ss_sp = stack;
  /* Staggered, or all tops would share one cache set. */
  context.uc_stack.ss_size = stack_bytes - made++ % 64 * cache_line;
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  starting = this;
  inside_.stack = stack;
  inside_.stack_bytes = context.uc_stack.ss_size;
  leave(outside_, inside_);
  setcontext(&context);
  die("cannot start a fibre");
}

SWITCHES void Fibre::resume() {
  if (__builtin_setjmp(outside_.place)) return arrive(inside_, outside_);
  if (!started_) start();
  leave(outside_, inside_);
  jump(inside_.place);
}

SWITCHES void Fibre::yield() {
  if (__builtin_setjmp(inside_.place)) return arrive(outside_, inside_);
  leave(inside_, outside_);
  jump(outside_.place);
}

} // namespace sim
