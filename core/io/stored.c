#include "io/stored.h"

#include "io/source.h"

#include <string.h>

/* A dtype's own type comes before those that widen to it. */
static const lk_stored_type types[] = {
    {"float64", "f8", "F64", 8, LK_FLOAT64}, {"float32", "f4", "F32", 4, LK_FLOAT32},
    {"float16", "f2", "F16", 2, LK_FLOAT16}, {"bfloat16", NULL, "BF16", 2, LK_BFLOAT16},
    {"int64", "i8", "I64", 8, LK_INT64},     {"int32", "i4", "I32", 4, LK_INT32},
    {"uint8", "u1", "U8", 1, LK_UINT8},      {"bool", "b1", "BOOL", 1, LK_BOOL},
    {"int8", "i1", "I8", 1, LK_INT32},       {"int16", "i2", "I16", 2, LK_INT32},
    {"uint16", "u2", "U16", 2, LK_INT32},    {"uint32", "u4", "U32", 4, LK_INT64},
    {"uint64", "u8", "U64", 8, LK_INT64},
};

const lk_stored_type *lk_stored_from_npy(const char *code) {
  for (int i = 0; i < LK_LENGTH(types); i++) {
    if (types[i].npy && strcmp(code, types[i].npy) == 0) return &types[i];
  }
  return NULL;
}

const lk_stored_type *lk_stored_from_safetensors(const char *code) {
  for (int i = 0; i < LK_LENGTH(types); i++) {
    if (strcmp(code, types[i].safetensors) == 0) return &types[i];
  }
  return NULL;
}

const lk_stored_type *lk_stored_from_dtype(lk_dtype dtype) {
  const lk_stored_type *type = types;
  while (type->dtype != dtype) type++;
  return type;
}

/* A file may put an element at any address, so each is copied. */
#define RETURN_AS(T)                       \
  do {                                     \
    T value;                               \
    memcpy(&value, element, sizeof value); \
    return (int64_t)value;                 \
  } while (0)

int64_t lk_stored_integer(const lk_stored_type *type, const uint8_t *element) {
  bool is_signed = type->name[0] == 'i';
  if (type->bytes == 1) return is_signed && *element > INT8_MAX ? *element - 256 : *element;
  if (type->bytes == 2 && is_signed) RETURN_AS(int16_t);
  if (type->bytes == 2) RETURN_AS(uint16_t);
  if (type->bytes == 4 && is_signed) RETURN_AS(int32_t);
  if (type->bytes == 4) RETURN_AS(uint32_t);
  RETURN_AS(int64_t);
}

static void reverse_bytes(uint8_t *data, int64_t count, int width) {
  for (int64_t i = 0; i < count; i++, data += width) {
    for (int low = 0, high = width - 1; low < high; low++, high--) {
      uint8_t byte = data[low];
      data[low] = data[high];
      data[high] = byte;
    }
  }
}

lk_status lk_stored_decode(const lk_stored_type *type, bool big_endian, uint8_t *data, int64_t count) {
  if (big_endian) reverse_bytes(data, count, type->bytes);
  /* Other writers may store any byte for true, and kernels rely on 1. */
  for (int64_t i = 0; type->dtype == LK_BOOL && i < count; i++) data[i] = data[i] != 0;
  if (type == lk_stored_from_dtype(type->dtype)) return LK_OK;

  /* The loop runs from the end, so that a widened element overwrites only those that have been read. */
  for (int64_t i = count; i-- > 0;) {
    int64_t value = lk_stored_integer(type, data + i * type->bytes);
    LK_EXPECT(value >= 0 || type->name[0] == 'i', "it holds the uint64 %llu, which is too large for int64",
              (unsigned long long)value);
    if (type->dtype == LK_INT32)
      memcpy(data + i * 4, &(int32_t){(int32_t)value}, 4);
    else
      memcpy(data + i * 8, &value, 8);
  }
  return LK_OK;
}
