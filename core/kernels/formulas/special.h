/* The C library lacks these functions. They compute in double for every dtype, since their series cancel.
 * One that a derivative calls has the name of its formula, by which create_graph finds it. */
#pragma once

#include "base/macros.h"

#include <math.h>

#define LK_PI 3.14159265358979323846

/* Winitzki's estimate is right to 2e-3, and each of Halley's steps triples the digits. Near 1 the steps use
 * erfc, which does not cancel there. */
LK_SHARED double lk_erfinv(double x) {
  double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  double logarithm = log1p(-size * size), middle = 2 / (LK_PI * 0.147) + logarithm / 2;
  double y = sqrt(fabs(sqrt(middle * middle - logarithm / 0.147) - middle));
  if (size < 1e-4) y = size;
  for (int step = 0; step < 3; step++) {
    double excess = size < 0.5 ? erf(y) - size : (1 - size) - erfc(y);
    y -= excess / (1.12837916709551257390 * exp(-y * y) + y * excess);
  }
  return copysign(y, x);
}

/* This reflects a negative x, steps up to 16 by the recurrence, and there sums the asymptotic series. */
LK_SHARED double digamma(double x) {
  if (x == 0) return -1 / x;
  if (x < 0 && x == floor(x)) return NAN;
  double sum = x < 0 ? -LK_PI / tan(LK_PI * (x - rint(x))) : 0;
  x = x < 0 ? 1 - x : x;
  while (x < 16) sum -= 1 / x++;
  double r = 1 / (x * x);
  return sum + log(x) - 0.5 / x -
         r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * (1.0 / 240 - r / 132))));
}

LK_SHARED double lk_inverse_power(double x, int exponent) {
  double result = 1, factor = 1 / x;
  for (; exponent > 0; exponent >>= 1) {
    result *= exponent & 1 ? factor : 1;
    factor *= factor;
  }
  return result;
}

/* Sums (x + k)^-s over k from 0, for an x that is not negative. Euler and Maclaurin's formula gives the tail.
 */
LK_SHARED double lk_hurwitz_zeta(int s, double x) {
  double sum = 0;
  while (x < 16 + 2 * s) sum += lk_inverse_power(x++, s);
  double r = 1 / (x * x), series = 1.0 / 47900160;
  series = -1.0 / 1209600 + series * r * (s + 7) * (s + 8);
  series = 1.0 / 30240 + series * r * (s + 5) * (s + 6);
  series = -1.0 / 720 + series * r * (s + 3) * (s + 4);
  series = 1.0 / 12 + series * r * (s + 1) * (s + 2);
  return sum + lk_inverse_power(x, s - 1) * (1.0 / (s - 1) + 0.5 / x + series * r * s);
}

/* For a negative x, the terms left of zero are the difference of two more such sums. */
LK_SHARED double digamma_derivative(double x, double order) {
  if (!(order >= 1 && order <= 1000)) return NAN;
  int s = (int)order + 1;
  double sign = s % 2 ? -1 : 1, fraction = x < 0 ? x - floor(x) : x, sum = lk_hurwitz_zeta(s, fraction);
  if (x < 0) sum += sign * (lk_hurwitz_zeta(s, 1 - fraction) - lk_hurwitz_zeta(s, 1 - x));
  for (int factor = 2; factor < s; factor++) sum *= factor;
  return sign * sum;
}
