/* Queries are taken a block at a time, each against all the keys that it can see. A thread therefore holds
 * BLOCK rows of weights, whatever the number of queries, and a causal block skips the keys after it. */
#include "kernels/attention.h"
#include "backends/cpu/floating/exponentials.h"
#include "kernels/matmul.h"
#include "kernels/random.h"
#include "tensor/layout.h"

#include <string.h>

enum { BLOCK = 64 };

typedef struct job {
  const lk_attention_arguments *p;
  lk_device *device;
  lk_kernel_function matmul;
  int64_t tasks, workers, scratch_each;
  T *scratch;
  _Atomic lk_status *failure;
} job;

typedef struct block {
  int64_t head;        /* its place in the flattened batch */
  int64_t first, rows; /* of the queries */
  int64_t keys;        /* that any of them can see */
  T *factors;          /* [keys]: what dropout multiplies a row by */
  T *weights, *slopes; /* [rows, keys]; only backward has slopes */
} block;

static int64_t offset_of(const lk_attention_arguments *p, const lk_attention_operand *x, int64_t head,
                         int64_t row) {
  int64_t offset = row * x->row_stride;
  for (int d = p->batch.ndim - 1; d >= 0; head /= p->batch.size[d--])
    offset += head % p->batch.size[d] * x->batch_stride[d];
  return offset;
}

static lk_matrix rows_from(const lk_attention_arguments *p, const lk_attention_operand *x, int64_t head,
                           int64_t row) {
  return (lk_matrix){.data = (const T *)x->data + offset_of(p, x, head, row), .leading = x->row_stride};
}

static lk_matrix transposed(lk_matrix matrix) {
  matrix.transposed = true;
  return matrix;
}

static void multiply(const job *work, lk_matmul_arguments product) {
  product.batch = 1;
  lk_status status = work->matmul(work->device, &product);
  if (status != LK_OK) *work->failure = status;
}

static block block_at(const job *work, int64_t worker, int64_t head, int64_t first) {
  const lk_attention_arguments *p = work->p;
  block at = {.head = head, .first = first, .rows = LK_MIN(BLOCK, p->queries - first)};
  at.keys = p->options.causal ? LK_MIN(p->keys, first + at.rows) : p->keys;
  at.factors = work->scratch + worker * work->scratch_each;
  at.weights = at.factors + at.keys;
  at.slopes = at.weights + at.rows * at.keys;
  return at;
}

LK_VECTORISED static void apply_mask(const lk_attention_arguments *p, int64_t offset, T *scores,
                                     int64_t count) {
  int64_t step = p->mask.column_stride;
  if (p->mask_is_bool) {
    const uint8_t *visible = (const uint8_t *)p->mask.data + offset;
    for (int64_t j = 0; j < count; j++) scores[j] += visible[j * step] ? 0 : -INFINITY;
  } else {
    const T *bias = (const T *)p->mask.data + offset;
    for (int64_t j = 0; j < count; j++) scores[j] += bias[j * step];
  }
}

/* exp leaves its vector code for a result that underflows, as that of every masked score would. */
static inline T exp_or_zero(T x) {
  const T least = sizeof(T) == sizeof(float) ? -87 : -708;
  T value = exp(x < least ? 0 : x);
  return x < least ? 0 : value;
}

LK_VECTORISED static void softmax_rows(const lk_attention_arguments *p, const block *at) {
  T scale = (T)p->options.scale;
  for (int64_t row = 0; row < at->rows; row++) {
    T *x = at->weights + row * at->keys;
    int64_t query = at->first + row, seen = p->options.causal ? LK_MIN(at->keys, query + 1) : at->keys;
    /* Whole vectors are quicker than a partial one at the end. */
    int64_t count = LK_MIN(at->keys, LK_CEIL_DIV(seen, LK_LANES) * LK_LANES);
    for (int64_t j = 0; j < count; j++) x[j] = j < seen ? x[j] * scale : -INFINITY;
    if (p->mask.data) apply_mask(p, offset_of(p, &p->mask, at->head, query), x, seen);
    T maximum = lk_cpu_row_maximum(x, count), shift = maximum == -INFINITY ? 0 : maximum;
#pragma omp simd
    for (int64_t j = 0; j < count; j++) x[j] = exp_or_zero(x[j] - shift);
    Wide sum = lk_cpu_sum(x, count);
    T inverse = sum == 0 ? 0 : (T)(1 / sum);
    for (int64_t j = 0; j < count; j++) x[j] *= inverse;
    memset(x + count, 0, (size_t)(at->keys - count) * sizeof(T));
  }
}

static void compute_weights(const job *work, const block *at) {
  const lk_attention_arguments *p = work->p;
  multiply(work, (lk_matmul_arguments){.m = at->rows,
                                       .n = at->keys,
                                       .k = p->width,
                                       .a = rows_from(p, &p->query, at->head, at->first),
                                       .b = transposed(rows_from(p, &p->key, at->head, 0)),
                                       .c = at->weights});
  softmax_rows(p, at);
}

LK_VECTORISED static void draw_factors(const lk_attention_arguments *p, const block *at, int64_t row) {
  enum { DRAWS = 64, WORDS = 4 * DRAWS };
  double dropout = p->options.dropout;
  uint32_t words[WORDS] = {0}, threshold = dropout < 1 ? (uint32_t)(dropout * 0x1p32) : 0;
  T kept = dropout < 1 ? (T)(1 / (1 - dropout)) : 0;
  lk_random stream = p->stream;
  int64_t first = (at->head * p->queries + at->first + row) * p->keys;
  for (int64_t done = 0, count = 0; done < at->keys; done += count) {
    int64_t draw = (first + done) / 4, skipped = (first + done) % 4;
    count = LK_MIN(WORDS - skipped, at->keys - done);
    int64_t draws = LK_CEIL_DIV(skipped + count, 4);
    for (int64_t i = 0; i < draws; i++) {
      lk_random_block bits = lk_random_block_at(stream, (uint64_t)(draw + i));
      for (int word = 0; word < 4; word++) words[4 * i + word] = bits.word[word];
    }
    for (int64_t j = 0; j < count; j++)
      at->factors[done + j] = LK_RANDOM_KEEPS(words[skipped + j], threshold) ? kept : 0;
  }
}

static inline void drop(const block *at, T *row) {
  for (int64_t j = 0; j < at->keys; j++) row[j] *= at->factors[j];
}

/* A task is one block. */
static void forward_task(const job *work, int64_t worker, int64_t task) {
  const lk_attention_arguments *p = work->p;
  int64_t blocks = LK_CEIL_DIV(p->queries, BLOCK);
  block at = block_at(work, worker, task / blocks, task % blocks * BLOCK);
  compute_weights(work, &at);
  for (int64_t row = 0; row < at.rows && p->options.dropout > 0; row++) {
    draw_factors(p, &at, row);
    drop(&at, at.weights + row * at.keys);
  }
  T *output = (T *)p->output.data + (at.head * p->queries + at.first) * p->value_width;
  multiply(work, (lk_matmul_arguments){.m = at.rows,
                                       .n = p->value_width,
                                       .k = at.keys,
                                       .a = {.data = at.weights, .leading = at.keys},
                                       .b = rows_from(p, &p->value, at.head, 0),
                                       .c = output});
}

/* Turns the gradient of the weights into that of the scores, and applies dropout to the weights. */
LK_VECTORISED static void softmax_backward_rows(const lk_attention_arguments *p, const block *at) {
  T scale = (T)p->options.scale;
  int64_t keys = at->keys;
  bool drops = p->options.dropout > 0;
  for (int64_t row = 0; row < at->rows; row++) {
    T *weights = at->weights + row * keys, *slopes = at->slopes + row * keys;
    if (drops) draw_factors(p, at, row);
    if (drops) drop(at, slopes);
    for (int64_t j = 0; j < keys; j++) slopes[j] *= weights[j];
    T total = (T)lk_cpu_sum(slopes, keys);
    for (int64_t j = 0; j < keys; j++) slopes[j] = (slopes[j] - weights[j] * total) * scale;
    if (drops) drop(at, weights);
  }
}

/* Adds to the gradient of the keys or the values, which is [keys, width] for each head. */
static void add_over_queries(const job *work, const block *at, const void *gradient, int64_t width,
                             const T *coefficients, const lk_attention_operand *rows) {
  if (!gradient) return;
  T *sum = (T *)gradient + at->head * work->p->keys * width;
  if (at->first == 0) memset(sum, 0, (size_t)(work->p->keys * width) * sizeof(T));
  multiply(work, (lk_matmul_arguments){.m = at->keys,
                                       .n = width,
                                       .k = at->rows,
                                       .a = {.data = coefficients, .leading = at->keys, .transposed = true},
                                       .b = rows_from(work->p, rows, at->head, at->first),
                                       .c = sum,
                                       .accumulate = true});
}

/* A task is a whole head, whose blocks add to the same gradients in order. */
static void backward_task(const job *work, int64_t worker, int64_t head) {
  const lk_attention_arguments *p = work->p;
  for (int64_t first = 0; first < p->queries; first += BLOCK) {
    block at = block_at(work, worker, head, first);
    compute_weights(work, &at);
    multiply(work, (lk_matmul_arguments){.m = at.rows,
                                         .n = at.keys,
                                         .k = p->value_width,
                                         .a = rows_from(p, &p->grad, head, first),
                                         .b = transposed(rows_from(p, &p->value, head, 0)),
                                         .c = at.slopes});
    softmax_backward_rows(p, &at);
    add_over_queries(work, &at, p->grad_value.data, p->value_width, at.weights, &p->grad);
    add_over_queries(work, &at, p->grad_key.data, p->width, at.slopes, &p->query);
    if (!p->grad_query.data) continue;
    T *grad_query = (T *)p->grad_query.data + (head * p->queries + first) * p->width;
    multiply(work, (lk_matmul_arguments){.m = at.rows,
                                         .n = p->width,
                                         .k = at.keys,
                                         .a = {.data = at.slopes, .leading = at.keys},
                                         .b = rows_from(p, &p->key, head, 0),
                                         .c = grad_query});
  }
}

static void run_workers(const void *context, int64_t first, int64_t end) {
  const job *work = context;
  for (int64_t worker = first; worker < end; worker++) {
    int64_t last = work->tasks * (worker + 1) / work->workers;
    for (int64_t task = work->tasks * worker / work->workers; task < last; task++)
      (work->p->output.data ? forward_task : backward_task)(work, worker, task);
  }
}

static lk_status attention(lk_device *device, const void *arguments) {
  static lk_kernel matmul_kernel = {.name = "matmul"};
  const lk_attention_arguments *p = arguments;
  int64_t heads = lk_shape_product(&p->batch, 0, p->batch.ndim);
  _Atomic lk_status failure = LK_OK;
  job work = {.p = p,
              .device = device,
              .matmul = lk_kernel_find(&matmul_kernel, device, LK_ELEMENT),
              .tasks = heads * (p->output.data ? LK_CEIL_DIV(p->queries, BLOCK) : 1),
              .scratch_each = ((p->output.data ? 1 : 2) * LK_MIN(BLOCK, p->queries) + 1) * p->keys,
              .failure = &failure};
  work.workers = LK_MIN(work.tasks, lk_thread_count());
  LK_AUTO lk_tensor *scratch = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){2, {work.workers, work.scratch_each}}, LK_ELEMENT, device, &scratch));
  work.scratch = lk_tensor_data(scratch);
  lk_cpu_parallel(work.workers, 8 * heads * p->queries * p->keys, run_workers, &work);
  return failure == LK_OK ? LK_OK : LK_FAIL(failure, "a matrix product inside attention failed");
}
LK_CPU_KERNEL("attention", attention);
LK_CPU_KERNEL("attention_backward", attention);
