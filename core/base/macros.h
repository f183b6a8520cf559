/* These are the few compiler extensions that the runtime relies on. GCC, Clang and nvcc have them all. */
#pragma once

#ifdef __cplusplus
#define LK_BEGIN_C extern "C" {
#define LK_END_C }
#else
#define LK_BEGIN_C
#define LK_END_C
#endif

/* Marks a formula that is compiled for both the host and the GPU. */
#ifdef __CUDACC__
#define LK_SHARED static inline __host__ __device__
#else
#define LK_SHARED static inline
#endif

#define LK_PRINTF(format_index, first_value) __attribute__((format(printf, format_index, first_value)))
#define LK_LENGTH(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define LK_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LK_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LK_CEIL_DIV(a, b) (((a) + (b)-1) / (b))

#define LK_JOIN(a, b) LK_JOIN_EXPANDED(a, b)
#define LK_JOIN_EXPANDED(a, b) a##b
#define LK_COUNT_ARGUMENTS(...) LK_FIFTH_ARGUMENT(__VA_ARGS__, 4, 3, 2, 1, 0)
#define LK_FIFTH_ARGUMENT(a, b, c, d, fifth, ...) fifth

/* The linker assembles these lists, so that adding an op or a kernel edits no central table. LK_ENLIST adds a
 * pointer to a list; LK_LIST names the bounds of this shared object's own copy. */
#define LK_ENLIST(list, type, pointer) \
  static const type *const LK_JOIN(enlisted_, __COUNTER__) __attribute__((used, section(#list))) = (pointer)
#define LK_LIST(list, type, first, end)                                                             \
  extern const type *const first[] __asm__("__start_" #list) __attribute__((visibility("hidden"))); \
  extern const type *const end[] __asm__("__stop_" #list) __attribute__((visibility("hidden")))
