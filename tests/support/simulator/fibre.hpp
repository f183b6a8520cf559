/* Stacks that take turns on one thread. */
#pragma once

#include <cstddef>

namespace sim {

class Fibre {
public:
  /* `main` must never return. */
  explicit Fibre(void (*main)()) : main_(main) {}
  /* Runs the fibre until it yields. */
  void resume();
  /* Called on the fibre. */
  void yield();

private:
  struct Side {
    void *place[5]; /* what __builtin_setjmp fills */
    const void *stack;
    size_t stack_bytes;
    void *fake_stack; /* AddressSanitizer's */
  };

  [[noreturn]] void start();
  static void enter();
  static void leave(Side &from, const Side &to);
  static void arrive(Side &from, const Side &at);

  void (*main_)();
  bool started_ = false;
  Side inside_ = {}, outside_ = {};
};

} // namespace sim
