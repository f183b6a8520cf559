#include "ops/resample_filters.h"

#include "tensor/copy.h"
#include "tensor/layout.h"

#include <math.h>
#include <string.h>

/* A row of the matrix is filled in order of position. With NULL as `weights`, only its span is found. */
typedef struct matrix_row {
  int64_t inputs;
  lk_window_span span;
  double *weights;
} matrix_row;

struct lk_filter {
  const char *name;
  void (*fill)(const lk_resampling *r, int64_t output, matrix_row *row);
  double (*curve)(double distance);
  int radius; /* at which the curve ends */
};

static int64_t nearest_inside(double position, int64_t inputs) {
  return (int64_t)fmin(fmax(position, 0), (double)(inputs - 1));
}

/* A position past an edge reads the edge. */
static void add(matrix_row *row, double position, double weight) {
  int64_t input = nearest_inside(position, row->inputs);
  if (row->span.end == 0) row->span.first = input;
  row->span.end = input + 1;
  if (row->weights) row->weights[input - row->span.first] += weight;
}

static double triangle(double distance) { return fmax(1 - fabs(distance), 0); }

static double keys(double distance, double a) {
  double x = fabs(distance);
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

static double sharp_cubic(double distance) { return keys(distance, -0.75); }

static double smooth_cubic(double distance) { return keys(distance, -0.5); }

static double lanczos(double distance) {
  double x = M_PI * distance;
  return x == 0 ? 1 : fabs(distance) < 3 ? 3 * sin(x) * sin(x / 3) / (x * x) : 0;
}

/* PyTorch chooses a neighbour in float32, and a wider type would sometimes choose the next. */
static void fill_nearest(const lk_resampling *r, int64_t output, matrix_row *row) {
  add(row, floorf((float)output * (float)r->step), 1);
}

static void fill_nearest_exact(const lk_resampling *r, int64_t output, matrix_row *row) {
  add(row, floorf((float)(((double)output + 0.5) * (float)r->step)), 1);
}

static void fill_interpolated(const lk_resampling *r, int64_t output, matrix_row *row) {
  double centre = r->align_corners ? r->step * (double)output : r->step * ((double)output + 0.5) - 0.5;
  for (int tap = 1 - r->filter->radius; tap <= r->filter->radius; tap++)
    add(row, floor(centre) + tap, r->filter->curve(floor(centre) + tap - centre));
}

static void fill_linear(const lk_resampling *r, int64_t output, matrix_row *row) {
  if (r->inputs == r->outputs)
    add(row, (double)output, 1);
  else
    fill_interpolated(r, output, row);
}

static void normalise(matrix_row *row) {
  int64_t count = row->weights ? row->span.end - row->span.first : 0;
  double total = 0;
  for (int64_t i = 0; i < count; i++) total += row->weights[i];
  for (int64_t i = 0; i < count && total != 0; i++) row->weights[i] /= total;
}

/* When the dimension shrinks, the curve widens with the step, so that every input counts. */
static void fill_antialiased(const lk_resampling *r, int64_t output, matrix_row *row) {
  double centre = r->step * ((double)output + 0.5), width = fmax(r->step, 1),
         reach = r->filter->radius * width;
  int64_t last = nearest_inside(centre + reach - 0.5, r->inputs);
  for (int64_t i = nearest_inside(centre - reach + 0.5, r->inputs); i <= last; i++)
    add(row, (double)i, r->filter->curve(((double)i + 0.5 - centre) / width));
  normalise(row);
}

/* Each input counts by how much of it the output covers. */
static void fill_box(const lk_resampling *r, int64_t output, matrix_row *row) {
  double from = r->step * (double)output, to = r->step * (double)(output + 1);
  int64_t first = nearest_inside(from, r->inputs), last = nearest_inside(ceil(to) - 1, r->inputs);
  for (int64_t i = first; i <= LK_MAX(first, last); i++)
    add(row, (double)i, fmin(to, (double)i + 1) - fmax(from, (double)i));
  normalise(row);
}

/* This is the box as OpenCV computes it when some dimension grows: from two inputs at most. */
static void fill_narrow_box(const lk_resampling *r, int64_t output, matrix_row *row) {
  double before = floor(r->step * (double)output),
         past = fmax((double)(output + 1) - (before + 1) / r->step, 0);
  past = (float)past - floorf((float)past);
  add(row, before, 1 - past);
  add(row, before + 1, past);
}

static const lk_filter filters[] = {{"nearest", fill_nearest},
                                    {"nearest-exact", fill_nearest_exact},
                                    {"linear", fill_linear, triangle, 1},
                                    {"cubic", fill_interpolated, sharp_cubic, 2},
                                    {"linear-antialias", fill_antialiased, triangle, 1},
                                    {"cubic-antialias", fill_antialiased, smooth_cubic, 2},
                                    {"lanczos", fill_antialiased, lanczos, 3},
                                    {"box", fill_box},
                                    {"narrow-box", fill_narrow_box}};

lk_status lk_filter_find(const char *name, const lk_filter **out) {
  for (int i = 0; i < LK_LENGTH(filters); i++) {
    *out = &filters[i];
    if (strcmp(name, filters[i].name) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT,
                 "filter must be nearest, nearest-exact, linear, cubic, linear-antialias, cubic-antialias, "
                 "lanczos, box or narrow-box, got \"%s\"",
                 name);
}

lk_status lk_resampling_matrix(const lk_resampling *r, lk_tensor **spans, lk_tensor **weights) {
  LK_TRY(lk_tensor_new(&(lk_shape){2, {r->outputs, 2}}, LK_INT64, lk_device_cpu(), spans));
  lk_window_span *span = lk_tensor_data(*spans);
  int64_t taps = 1;
  for (int64_t output = 0; output < r->outputs; output++) {
    matrix_row row = {.inputs = r->inputs};
    r->filter->fill(r, output, &row);
    span[output] = row.span;
    taps = LK_MAX(taps, row.span.end - row.span.first);
  }
  LK_TRY(lk_tensor_zeros(&(lk_shape){2, {r->outputs, taps}}, LK_FLOAT64, lk_device_cpu(), weights));
  for (int64_t output = 0; output < r->outputs; output++) {
    matrix_row row = {.inputs = r->inputs, .weights = (double *)lk_tensor_data(*weights) + output * taps};
    r->filter->fill(r, output, &row);
  }
  return LK_OK;
}
