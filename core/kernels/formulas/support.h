/* Formulas are written with these helpers, in C and in CUDA C++. The maths functions must be type-generic. */
#pragma once

#include "base/macros.h"
#include "kernels/formulas/special.h"

#include <stdint.h>

/* Given (a, b), the first makes (T a, T b) and the second makes 2. */
#define LK_TYPED_PARAMETERS(...) (LK_JOIN(LK_TYPED_, LK_COUNT_ARGUMENTS(__VA_ARGS__))(__VA_ARGS__))
#define LK_TYPED_1(a) T a
#define LK_TYPED_2(a, b) T a, T b
#define LK_TYPED_3(a, b, c) T a, T b, T c
#define LK_TYPED_4(a, b, c, d) T a, T b, T c, T d

#define LK_INTEGER_OR_REAL(integer, real) ((T)0.5 == 0 ? (T)(integer) : (T)(real))
#define LK_IS_NAN(x) ((x) != (x))

/* (1 + tanh(u)) / 2 is the logistic function of 2u, and exp takes a third of tanh's time. */
#define LK_GELU_GATE(x) (1 / (1 + exp((T)-1.59576912160573071176 * ((x) + (T)0.044715 * (x) * (x) * (x)))))

/* These wrap on overflow and never trap. The ops refuse a zero divisor and a negative exponent beforehand. */
LK_SHARED int64_t lk_int64_remainder(int64_t a, int64_t b) {
  int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

LK_SHARED int64_t lk_int64_floor_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

LK_SHARED int64_t lk_int64_divide(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? (int64_t)((uint64_t)a * (uint64_t)b) : a / b;
}

/* A count that is negative, or 64 or more, shifts every bit out. */
LK_SHARED int64_t lk_int64_shift_left(int64_t a, int64_t count) {
  return (uint64_t)count < 64 ? (int64_t)((uint64_t)a << count) : 0;
}

LK_SHARED int64_t lk_int64_shift_right(int64_t a, int64_t count) {
  return a >> ((uint64_t)count < 64 ? count : 63);
}

LK_SHARED int64_t lk_int64_power(int64_t base, int64_t exponent) {
  uint64_t result = 1, factor = (uint64_t)base;
  if (exponent < 0 && base != 1 && base != -1) return 0;
  for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, factor *= factor)
    result *= bits & 1 ? factor : 1;
  return (int64_t)result;
}

/* Says whether a floored division's remainder differs from fmod's. */
#define LK_FLOORS_DOWN(a, b) (fmod(a, b) != 0 && (fmod(a, b) < 0) != ((b) < 0))
#define LK_REAL_FLOOR_DIVIDE(a, b) \
  ((b) == 0 ? (a) / (b) : rint(((a)-fmod(a, b)) / (b)) - (T)LK_FLOORS_DOWN(a, b))
