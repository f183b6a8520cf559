#include "kernels/clip.h"
#include "backends/cpu/element.h"

LK_VECTORISED static Wide sum_of_squares(const T *x, int64_t count) {
  enum { STRIP = 1024 };
  T squares[STRIP];
  Wide sum = 0;
  for (int64_t done = 0; done < count; done += STRIP) {
    int64_t length = LK_MIN(STRIP, count - done);
    for (int64_t i = 0; i < length; i++) squares[i] = x[done + i] * x[done + i];
    sum += lk_cpu_sum(squares, length);
  }
  return sum;
}

static lk_status square_sum(lk_device *device, const void *arguments) {
  (void)device;
  const lk_clip_arguments *p = arguments;
  *p->scalar = 0;
  for (int64_t i = 0; i < p->count; i++)
    *p->scalar += sum_of_squares(p->tensors[i].data, p->tensors[i].count);
  return LK_OK;
}
LK_CPU_KERNEL("square_sum", square_sum);

typedef struct scaling {
  T *values;
  T factor;
} scaling;

LK_VECTORISED static void scale_range(const void *context, int64_t first, int64_t end) {
  scaling work = *(const scaling *)context;
  for (int64_t i = first; i < end; i++) work.values[i] *= work.factor;
}

static lk_status scale_each(lk_device *device, const void *arguments) {
  (void)device;
  const lk_clip_arguments *p = arguments;
  T factor = (T)*p->scalar;
  for (int64_t i = 0; i < p->count && factor != 1; i++)
    lk_cpu_parallel(p->tensors[i].count, p->tensors[i].count, scale_range,
                    &(scaling){p->tensors[i].data, factor});
  return LK_OK;
}
LK_CPU_KERNEL("scale_each", scale_each);
