#include "ops/window.h"

#include "tensor/layout.h"

lk_status lk_pair_read(const char *name, const lk_value *value, int64_t pair[2]) {
  if (!value->given) return LK_OK;
  int64_t count = value->sizes.count;
  LK_REQUIRE(count == 1 || count == 2, "%s must be one number or a pair, got %lld numbers", name,
             (long long)count);
  pair[0] = value->sizes.size[0];
  pair[1] = value->sizes.size[count - 1];
  return LK_OK;
}

lk_status lk_size_check(const char *name, int64_t size, int64_t least) {
  LK_REQUIRE(size >= least && size <= INT32_MAX, "%s must be from %lld to %d, got %lld", name,
             (long long)least, INT32_MAX, (long long)size);
  return LK_OK;
}

lk_status lk_pair_check(const char *name, const int64_t pair[2], int64_t least) {
  LK_TRY(lk_size_check(name, pair[0], least));
  return lk_size_check(name, pair[1], least);
}

lk_status lk_window_check(const lk_window *window) {
  LK_TRY(lk_pair_check("kernel_size", window->size, 1));
  LK_TRY(lk_pair_check("stride", window->stride, 1));
  LK_TRY(lk_pair_check("padding", window->padding, 0));
  return lk_pair_check("dilation", window->dilation, 1);
}

lk_status lk_images_check(const lk_tensor *x) {
  const lk_shape *shape = &x->layout.shape;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(shape->ndim == 3 || shape->ndim == 4,
             "expected shape [batch, channels, height, width] or [channels, height, width], got %s",
             LK_SHAPE_TEXT(shape));
  return lk_pair_check("the height and width of the input", &shape->size[shape->ndim - 2], 1);
}

lk_status lk_axis_slide(lk_axis *axis, const lk_tensor *x, int dim, const char *lines, bool ceil_mode) {
  axis->input = lk_tensor_size(x, dim);
  int64_t padded = axis->input + 2 * axis->padding, extent = (axis->taps - 1) * axis->dilation + 1;
  int64_t room = padded - extent + (ceil_mode ? axis->stride - 1 : 0);
  LK_REQUIRE(room >= 0, "the kernel spans %lld %s, but an input of shape %s has only %lld with its padding",
             (long long)extent, lines, LK_SHAPE_TEXT(&x->layout.shape), (long long)padded);
  axis->output = room / axis->stride + 1;
  if (ceil_mode && lk_axis_position(axis, axis->output - 1, 0) >= axis->input) axis->output--;
  return LK_OK;
}

lk_status lk_window_slide(const lk_window *window, const lk_tensor *x, bool ceil_mode, lk_axis axes[2]) {
  for (int i = 0; i < 2; i++) {
    axes[i] = (lk_axis){.taps = window->size[i],
                        .stride = window->stride[i],
                        .padding = window->padding[i],
                        .dilation = window->dilation[i]};
    LK_TRY(lk_axis_slide(&axes[i], x, lk_tensor_ndim(x) - 2 + i, i == 0 ? "rows" : "columns", ceil_mode));
  }
  return lk_pair_check("the height and width of the result", (int64_t[]){axes[0].output, axes[1].output}, 1);
}
