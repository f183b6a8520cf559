/* oneDNN compiles a primitive for each set of sizes, and chooses the layouts that it works in. A plan keeps
 * that primitive, and the reorders between its layouts and ours. */
#include "backends/cpu/convolution_plan.h"

#include "backends/cpu/onednn.h"
#include "base/threads.h"
#include "device/memory.h"

#include <string.h>

/* Operands are numbered by role, and these come after them. */
enum { BIAS = LK_CONVOLUTION_ROLES, SCRATCH, OPERANDS };
enum { MOST_PLANS = 256 };

/* The key has no padding, so memcmp compares it. */
typedef struct plan_key {
  lk_convolution sizes;
  int64_t written, has_bias, threads;
} plan_key;

typedef struct plan {
  plan_key key;
  dnnl_primitive_t convolution;                    /* NULL if oneDNN declined */
  dnnl_primitive_t reorders[LK_CONVOLUTION_ROLES]; /* NULL where it works in our layout */
  lk_onednn_layout *plain[LK_CONVOLUTION_ROLES];
  const lk_onednn_layout *chosen[OPERANDS]; /* the primitive owns them */
} plan;

/* This table says what oneDNN calls each operand, by the role that is written. */
static const int argument_names[LK_CONVOLUTION_ROLES][OPERANDS] = {
    [LK_CONVOLUTION_INPUT] = {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST, 0, DNNL_ARG_SCRATCHPAD},
    [LK_CONVOLUTION_WEIGHT] = {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST, 0,
                               DNNL_ARG_SCRATCHPAD},
    [LK_CONVOLUTION_OUTPUT] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS,
                               DNNL_ARG_SCRATCHPAD}};

static dnnl_engine_t engine;
static dnnl_stream_t stream;

static void clear_plan(plan *p) {
  dnnl_primitive_destroy(p->convolution);
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    dnnl_primitive_destroy(p->reorders[role]);
    lk_onednn_layout_destroy(p->plain[role]);
  }
  *p = (plan){0};
}

static void clear_choice(dnnl_primitive_desc_t *choice) { dnnl_primitive_desc_destroy(*choice); }
#define AUTO_CHOICE __attribute__((cleanup(clear_choice)))

static dnnl_status_t describe(const lk_convolution *sizes, lk_convolution_role role, bool plain,
                              lk_onednn_layout **out) {
  static const dnnl_format_tag_t row_major[] = {dnnl_abcd, dnnl_abcde, dnnl_abcdef},
                                 channels_last[][2] = {{dnnl_acdb, dnnl_acdeb}, {dnnl_abdec, dnnl_abdefc}};
  lk_shape shape = lk_convolution_shape_in(sizes, role, lk_convolution_library_axes(sizes));
  bool has_groups = role == LK_CONVOLUTION_WEIGHT && sizes->groups > 1;
  if (has_groups) { /* They get a dimension of their own. */
    memmove(shape.size + 1, shape.size, (size_t)shape.ndim++ * sizeof *shape.size);
    shape.size[0] = sizes->groups;
    shape.size[1] = sizes->outputs;
  }
  dnnl_format_tag_t ours =
      sizes->channels_last ? channels_last[has_groups][sizes->axes == 3] : row_major[shape.ndim - 4];
  return lk_onednn_layout_create(&shape, plain ? ours : dnnl_format_tag_any, out);
}

static void clear_problem(lk_onednn_convolution *problem) {
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) lk_onednn_layout_destroy(problem->layouts[role]);
  lk_onednn_layout_destroy(problem->bias);
  dnnl_primitive_attr_destroy(problem->attributes);
}

static dnnl_status_t choose(const plan_key *key, dnnl_primitive_desc_t *out) {
  const lk_convolution *c = &key->sizes;
  __attribute__((cleanup(clear_problem))) lk_onednn_convolution problem = {.engine = engine};
  for (int i = 0; i < lk_convolution_library_axes(c); i++) {
    lk_axis axis = lk_convolution_library_axis(c, i);
    problem.stride[i] = axis.stride;
    problem.gaps[i] = axis.dilation - 1;
    problem.padding[i] = axis.padding;
  }
  /* With one input channel, oneDNN's choice for the weight's gradient is several times slower than our
   * layout. */
  bool plain = key->written == LK_CONVOLUTION_WEIGHT && c->groups * c->inputs == 1 && !c->channels_last;
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++)
    LK_ONEDNN_TRY(describe(c, role, plain, &problem.layouts[role]));
  if (key->has_bias)
    LK_ONEDNN_TRY(lk_onednn_layout_create(&(lk_shape){1, {c->groups * c->outputs}}, dnnl_a, &problem.bias));
  /* Scratch memory comes from our allocator, which counts it and reuses it. */
  LK_ONEDNN_TRY(dnnl_primitive_attr_create(&problem.attributes));
  LK_ONEDNN_TRY(dnnl_primitive_attr_set_scratchpad_mode(problem.attributes, dnnl_scratchpad_mode_user));

  if (key->written == LK_CONVOLUTION_OUTPUT)
    return lk_onednn_convolution_choose(&problem, LK_CONVOLUTION_OUTPUT, NULL, out);
  AUTO_CHOICE dnnl_primitive_desc_t forward = NULL;
  LK_ONEDNN_TRY(lk_onednn_convolution_choose(&problem, LK_CONVOLUTION_OUTPUT, NULL, &forward));
  return lk_onednn_convolution_choose(&problem, (lk_convolution_role)key->written, forward, out);
}

static dnnl_status_t make_reorder(plan *p, lk_convolution_role role) {
  LK_ONEDNN_TRY(describe(&p->key.sizes, role, true, &p->plain[role]));
  if (dnnl_memory_desc_equal(p->plain[role], p->chosen[role])) return dnnl_success;
  bool is_result = role == p->key.written;
  AUTO_CHOICE dnnl_primitive_desc_t choice = NULL;
  LK_ONEDNN_TRY(dnnl_reorder_primitive_desc_create(&choice, is_result ? p->chosen[role] : p->plain[role],
                                                   engine, is_result ? p->plain[role] : p->chosen[role],
                                                   engine, NULL));
  return dnnl_primitive_create(&p->reorders[role], choice);
}

static dnnl_status_t make_plan(plan *p) {
  if (!engine) LK_ONEDNN_TRY(dnnl_engine_create(&engine, dnnl_cpu, 0));
  if (!stream) LK_ONEDNN_TRY(dnnl_stream_create(&stream, engine, dnnl_stream_in_order));
  AUTO_CHOICE dnnl_primitive_desc_t choice = NULL;
  const_dnnl_primitive_desc_t kept = NULL;
  LK_ONEDNN_TRY(choose(&p->key, &choice));
  LK_ONEDNN_TRY(dnnl_primitive_create(&p->convolution, choice));
  LK_ONEDNN_TRY(dnnl_primitive_get_primitive_desc(p->convolution, &kept));
  for (int i = 0; i < OPERANDS; i++) {
    if (i == BIAS && !p->key.has_bias) continue;
    p->chosen[i] =
        dnnl_primitive_desc_query_md(kept, dnnl_query_exec_arg_md, argument_names[p->key.written][i]);
  }
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) LK_ONEDNN_TRY(make_reorder(p, role));
  return dnnl_success;
}

/* A new plan replaces the oldest. */
static dnnl_status_t find_plan(const plan_key *key, const plan **out) {
  static plan plans[MOST_PLANS];
  static int oldest;
  for (int i = 0; i < MOST_PLANS; i++) {
    *out = &plans[i];
    if (memcmp(&plans[i].key, key, sizeof *key) == 0) return dnnl_success;
  }
  plan *fresh = &plans[oldest];
  clear_plan(fresh);
  fresh->key = *key;
  dnnl_status_t status = make_plan(fresh);
  if (status != dnnl_success) clear_plan(fresh);
  if (status != dnnl_success && status != dnnl_unimplemented) return status;
  fresh->key = *key;
  oldest = (oldest + 1) % MOST_PLANS;
  *out = fresh;
  return dnnl_success;
}

/* An execution holds the objects of one call. */
typedef struct execution {
  lk_device *device;
  lk_block *blocks[OPERANDS];
  dnnl_memory_t plain[LK_CONVOLUTION_ROLES], chosen[OPERANDS];
} execution;

static void clear_execution(execution *e) {
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) dnnl_memory_destroy(e->plain[role]);
  for (int i = 0; i < OPERANDS; i++) {
    dnnl_memory_destroy(e->chosen[i]);
    if (e->blocks[i]) lk_block_release(e->device, e->blocks[i]);
  }
}

static dnnl_status_t reorder(dnnl_primitive_t primitive, dnnl_memory_t from, dnnl_memory_t to) {
  return dnnl_primitive_execute(primitive, stream, 2,
                                (dnnl_exec_arg_t[]){{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
}

static dnnl_status_t execute(const plan *p, const lk_convolution_arguments *given, execution *e) {
  int written = given->written, count = 0;
  dnnl_exec_arg_t arguments[OPERANDS];
  for (int i = 0; i < OPERANDS; i++) {
    void *ours = i < BIAS ? given->data[i] : i == BIAS ? (void *)given->bias : NULL;
    void *theirs = e->blocks[i] ? e->blocks[i]->data : ours;
    if (!theirs) continue;
    LK_ONEDNN_TRY(dnnl_memory_create(&e->chosen[i], p->chosen[i], engine, theirs));
    arguments[count++] = (dnnl_exec_arg_t){argument_names[written][i], e->chosen[i]};
    if (i >= BIAS || !p->reorders[i]) continue;
    LK_ONEDNN_TRY(dnnl_memory_create(&e->plain[i], p->plain[i], engine, ours));
    if (i != written) LK_ONEDNN_TRY(reorder(p->reorders[i], e->plain[i], e->chosen[i]));
  }
  LK_ONEDNN_TRY(dnnl_primitive_execute(p->convolution, stream, count, arguments));
  if (p->reorders[written])
    LK_ONEDNN_TRY(reorder(p->reorders[written], e->chosen[written], e->plain[written]));
  return dnnl_stream_wait(stream);
}

/* oneDNN's kernels count an image's bytes in 32 bits, and do not all check that they fit. */
static bool is_in_range(const lk_convolution *c) {
  enum { LARGEST_STEP = 1 << 10, MOST_ELEMENTS = 1 << 28 };
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    lk_shape shape = lk_convolution_shape(c, role);
    if (shape.size[0] > INT32_MAX) return false;
    if (lk_shape_product(&shape, role == LK_CONVOLUTION_WEIGHT ? 0 : 1, shape.ndim) > MOST_ELEMENTS)
      return false;
  }
  for (int i = 0; i < lk_convolution_library_axes(c); i++) {
    lk_axis axis = lk_convolution_library_axis(c, i);
    if ((axis.stride | axis.padding | axis.dilation) >= LARGEST_STEP) return false;
  }
  return true;
}

lk_status lk_onednn_convolve(lk_device *device, const lk_convolution_arguments *arguments, bool *done) {
  if (!is_in_range(&arguments->sizes)) return LK_OK;
  plan_key key = {arguments->sizes, arguments->written, arguments->bias != NULL, lk_thread_count()};
  const plan *p = NULL;
  LK_TRY(lk_onednn_check(find_plan(&key, &p)));
  if (!p->convolution) return LK_OK;

  __attribute__((cleanup(clear_execution))) execution e = {.device = device};
  for (int i = 0; i < OPERANDS; i++) {
    bool needs_memory = i == SCRATCH || (i < BIAS && p->reorders[i]);
    size_t bytes = needs_memory && p->chosen[i] ? dnnl_memory_desc_get_size(p->chosen[i]) : 0;
    if (bytes > 0) LK_TRY(lk_block_acquire(device, bytes, &e.blocks[i]));
  }
  *done = true;
  return lk_onednn_check(execute(p, arguments, &e));
}
