/* swapcontext makes a system call for the signal mask on every switch. So ucontext only gives a fibre its
 * stack, and later switches use the compiler's own jump, which moves three words. */
#include "fibre.hpp"

#include "settings.hpp"

#include <sys/mman.h>
#include <ucontext.h>

namespace sim {
namespace {

constexpr size_t stack_bytes = 64 << 10, cache_line = 64;

/* The jump may not be in the function that set its place. */
[[noreturn]] __attribute__((noinline)) void jump(void **place) { __builtin_longjmp(place, 1); }

} // namespace

__attribute__((noinline)) void Fibre::start() {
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
  makecontext(&context, main_, 0);
  setcontext(&context);
  die("cannot start a fibre");
}

void Fibre::resume() {
  if (__builtin_setjmp(outside_)) return;
  if (!started_) start();
  jump(inside_);
}

void Fibre::yield() {
  if (!__builtin_setjmp(inside_)) jump(outside_);
}

} // namespace sim
