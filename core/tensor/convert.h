/* These are the conversions between dtypes that C lacks or leaves undefined. They give the same bits on every
 * device. */
#pragma once

#include "base/macros.h"

#include <stdint.h>
#include <string.h>

LK_SHARED uint32_t lk_float_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

LK_SHARED float lk_float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

LK_SHARED float lk_bfloat16_to_float(uint16_t bits) { return lk_float_from_bits((uint32_t)bits << 16); }

/* Rounds to nearest, ties to even. */
LK_SHARED uint16_t lk_bfloat16_from_float(float value) {
  uint32_t bits = lk_float_to_bits(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

LK_SHARED float lk_float16_to_float(uint16_t bits) {
  uint32_t sign = (uint32_t)(bits & 0x8000U) << 16, magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return lk_float_from_bits(sign | 0x7F800000U | magnitude << 13);
  if (magnitude < 0x400U)
    return lk_float_from_bits(sign | lk_float_to_bits((float)(int32_t)magnitude * 0x1p-24F));
  return lk_float_from_bits(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

/* Rounds to nearest, ties to even. */
LK_SHARED uint16_t lk_float16_from_float(float value) {
  uint32_t bits = lk_float_to_bits(value), sign = bits >> 16 & 0x8000U, magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return (uint16_t)(sign | 0x7E00U);
  if (magnitude >= lk_float_to_bits(65520.0F)) return (uint16_t)(sign | 0x7C00U);
  if (magnitude < lk_float_to_bits(0x1p-14F)) {
    /* Floats near 0.5 are spaced as float16's subnormals are, so this addition does the rounding. */
    return (uint16_t)(sign |
                      (lk_float_to_bits(lk_float_from_bits(magnitude) + 0.5F) - lk_float_to_bits(0.5F)));
  }
  return (uint16_t)(sign | (magnitude - ((127U - 15U) << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13);
}

/* Truncates. NaN and numbers out of range give the lowest int64. Narrower integers then wrap. */
LK_SHARED int64_t lk_int64_from_real(double value) {
  return value >= -0x1p63 && value < 0x1p63 ? (int64_t)value : INT64_MIN;
}
