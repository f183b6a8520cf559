/* Lockstep's C API: all that programs, bindings and plug-ins can call. docs/c-api.md is its guide.
 *
 * Errors. A call that can fail returns an lk_status, and leaves a message for lk_error_message. A NULL, a
 * value of the wrong kind or a number out of range is such a failure. A call that returns no status answers a
 * NULL object with NULL, false or -1. No call can detect a pointer that dangles, or a buffer that is too
 * short.
 *
 * Ownership. Arguments are borrowed and results are owned, unless a comment says otherwise. The variable that
 * takes a tensor must hold NULL or a tensor, which is then released. One that takes a list or lk_results must
 * likewise be zeroed or hold an earlier result.
 *
 * Counting. Dimensions and positions count from 0, or from the end when negative. Messages, help and the
 * defaults in signatures count them from 1, as Lua scripts do.
 *
 * Threads. A process has one runtime, with one set of open scopes and one random generator.
 *  - A call that is marked "Any thread" may be made at any time, even while another thread is in the runtime,
 *    and never waits for that thread. Calls that release an object are among these, for the sake of garbage
 *    collectors. On any thread but the one that last used the runtime they only queue the object, and the
 * next unmarked call frees it.
 *  - Unmarked calls may come from any thread too, but they take a lock, and so run one at a time. Ranks must
 *    make their collectives in one order, so give each rank's training to one thread.
 *  - Your callbacks run on the thread whose call led to them, and may call the API. Threads that they start
 * may make only the marked calls. In a process that runs Lua, unmarked calls belong inside callbacks.
 *  - Nothing may be called from a signal handler, or in a forked child. */
#ifndef LK_LOCKSTEP_H
#define LK_LOCKSTEP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The number in the library's soname. It rises when a program that was built earlier could no longer run. */
#define LK_ABI_VERSION 1

#define LK_EXTERN __attribute__((visibility("default")))

typedef struct lk_archive lk_archive;
typedef struct lk_device lk_device;
typedef struct lk_group lk_group;
typedef struct lk_op lk_op;
typedef struct lk_optimizer lk_optimizer;
typedef struct lk_reducer lk_reducer;
typedef struct lk_tensor lk_tensor;
typedef struct lk_work lk_work;

/* Errors */

typedef int lk_status;
enum {
  LK_OK,
  LK_ERROR_ARGUMENT,
  LK_ERROR_MEMORY,
  LK_ERROR_DEVICE,
  LK_ERROR_AUTOGRAD,
  LK_ERROR_COMM,
  LK_ERROR_IO
};

/* The message of the calling thread's latest failure, which its next failure overwrites. Any thread. */
LK_EXTERN const char *lk_error_message(void);
/* Sets that message, for a failure of your own. Any thread. */
LK_EXTERN void lk_error_set(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define LK_FAIL(status, ...) (lk_error_set(__VA_ARGS__), (status))
/* These two return from the enclosing function on a failure. */
#define LK_TRY(call)                          \
  do {                                        \
    lk_status lk_tried_ = (call);             \
    if (lk_tried_ != LK_OK) return lk_tried_; \
  } while (0)
#define LK_REQUIRE(condition, ...)                                    \
  do {                                                                \
    if (!(condition)) return LK_FAIL(LK_ERROR_ARGUMENT, __VA_ARGS__); \
  } while (0)

/* The runtime */

/* Starts the runtime, and takes this process's place in its job. Later calls do nothing. The first call that
 * needs the runtime would do the same, but not every call can report a failure. */
LK_EXTERN lk_status lk_init(void);
/* Any thread. */
LK_EXTERN const char *lk_version(void);
/* Restarts this rank's random numbers. Until they are seeded, ranks draw different ones. */
LK_EXTERN lk_status lk_manual_seed(uint64_t seed);
/* The number of threads that large ops use on the CPU. */
LK_EXTERN lk_status lk_thread_count_set(int64_t count);

/* Devices. Each is opened on first use, and lives as long as the process. */

/* The name is "cpu", "cpu:1", "cuda" or "cuda:1". */
LK_EXTERN lk_status lk_device_get(const char *name, lk_device **out);
LK_EXTERN lk_device *lk_device_cpu(void);
/* The type is "cpu" or "cuda". If there is no such device, this fails and says why. */
LK_EXTERN lk_status lk_device_count(const char *type, int *count);
/* Waits for the work that is queued on a device, or on every open one if `device` is NULL. */
LK_EXTERN lk_status lk_device_synchronize(lk_device *device);
/* Any thread, for these three. On a GPU the stream is the cudaStream_t on which ops run, and otherwise NULL.
 */
LK_EXTERN const char *lk_device_name(const lk_device *device);
LK_EXTERN int lk_device_index(const lk_device *device);
LK_EXTERN void *lk_device_stream(const lk_device *device);

/* Tensors */

typedef int lk_dtype;
enum { LK_BOOL, LK_UINT8, LK_INT32, LK_INT64, LK_FLOAT16, LK_BFLOAT16, LK_FLOAT32, LK_FLOAT64 };

/* Any thread, for these two. They give NULL and -1 for a number that is no dtype. */
LK_EXTERN const char *lk_dtype_name(lk_dtype dtype);
LK_EXTERN int64_t lk_dtype_size(lk_dtype dtype);

enum { LK_MAX_DIMS = 12 };

typedef struct lk_shape {
  int ndim;
  int64_t size[LK_MAX_DIMS];
} lk_shape;

typedef struct lk_scalar {
  lk_dtype dtype; /* LK_FLOAT64 holds `real`; LK_INT64 and LK_BOOL hold `integer` */
  union {
    int64_t integer;
    double real;
  } as;
} lk_scalar;

/* Any thread, for these two. */
LK_EXTERN lk_scalar lk_scalar_integer(int64_t value);
LK_EXTERN lk_scalar lk_scalar_real(double value);

typedef struct lk_tensor_list {
  lk_tensor **items;
  int64_t count;
} lk_tensor_list;

/* A contiguous tensor with unspecified contents. */
LK_EXTERN lk_status lk_tensor_new(const lk_shape *shape, lk_dtype dtype, lk_device *device, lk_tensor **out);

/* Memory that the runtime did not allocate. */
typedef struct lk_memory {
  void *data; /* on `device`, and aligned to an element */
  size_t bytes;
  lk_device *device;
  /* Unless it is NULL, this is called once nothing uses the memory any more. Work that is queued on a GPU's
   * stream may still do so. It is not called if lk_tensor_wrap fails, and may make only "Any thread" calls.
   */
  void (*release)(void *context);
  void *context;
} lk_memory;

/* A tensor on that memory, with no copy. `strides` count elements, and NULL means row-major order. Wrap the
 * same bytes only once, and take views of the result: the runtime assumes that two wrappings do not overlap.
 */
LK_EXTERN lk_status lk_tensor_wrap(const lk_memory *memory, const lk_shape *shape, const int64_t *strides,
                                   lk_dtype dtype, lk_tensor **out);

/* Adds a reference, and returns the tensor. */
LK_EXTERN lk_tensor *lk_tensor_retain(lk_tensor *tensor);
/* Any thread, for these two. The second is for a list that the runtime has filled. */
LK_EXTERN void lk_tensor_release(lk_tensor *tensor);
LK_EXTERN void lk_tensor_list_clear(lk_tensor_list *list);

/* LK_AUTO lk_tensor *x = NULL; releases x when its block ends. */
#define LK_AUTO __attribute__((cleanup(lk_tensor_clear)))
static inline void lk_tensor_clear(lk_tensor **tensor) {
  lk_tensor_release(*tensor);
  *tensor = NULL;
}

/* Any thread, for these six. The pointers are borrowed from the tensor. Strides count elements. */
LK_EXTERN const lk_shape *lk_tensor_shape(const lk_tensor *tensor);
LK_EXTERN const int64_t *lk_tensor_strides(const lk_tensor *tensor);
LK_EXTERN lk_dtype lk_tensor_dtype(const lk_tensor *tensor);
LK_EXTERN lk_device *lk_tensor_device(const lk_tensor *tensor);
LK_EXTERN int64_t lk_tensor_numel(const lk_tensor *tensor);
LK_EXTERN bool lk_tensor_is_contiguous(const lk_tensor *tensor);

/* The address of the first element, on the tensor's device. It holds while the tensor lives, except that a
 * backward may move a gradient. */
LK_EXTERN lk_status lk_tensor_data(lk_tensor *tensor, const void **out);
/* The same, for writing. Ask again before each write, to wrapped memory too: that is how backward and the
 * comparison of replicas learn that the tensor has changed. */
LK_EXTERN lk_status lk_tensor_mutable_data(lk_tensor *tensor, void **out);

/* These copy all the elements, in row-major order, to or from host memory. Reading waits for the device. */
LK_EXTERN lk_status lk_tensor_read(lk_tensor *tensor, void *host);
LK_EXTERN lk_status lk_tensor_write(lk_tensor *tensor, const void *host);
LK_EXTERN lk_status lk_tensor_item(lk_tensor *tensor, lk_scalar *out);

/* Ops. Each is declared once, with a signature such as
 * "tensor x, dims? dim, *, bool keepdim = false -> tensor". A parameter with a `?` or a default may be left
 * out. Any parameter may be given by name, and those after `*` only so. */

/* The kinds of argument, each with the types of parameter that take it. */
typedef int lk_value_kind;
enum {
  LK_VALUE_NONE,     /* any that may be left out */
  LK_VALUE_TENSOR,   /* tensor, operand; a NULL tensor counts as none */
  LK_VALUE_TENSORS,  /* tensors */
  LK_VALUE_BOOL,     /* bool, scalar, operand */
  LK_VALUE_INTEGER,  /* integer, index, number, scalar, operand, and any type that takes INTEGERS */
  LK_VALUE_REAL,     /* number, scalar, operand */
  LK_VALUE_INTEGERS, /* dims, shape, sizes, padding, cuts, extents */
  LK_VALUE_STRING,   /* string, padding, and the name of a dtype or a device */
  LK_VALUE_DTYPE,    /* dtype */
  LK_VALUE_DEVICE    /* device */
};

/* An op's argument. It borrows whatever it points to. */
typedef struct lk_value {
  lk_value_kind kind;
  const char *name; /* of its parameter, or NULL for the next by position */
  int64_t count;    /* of `tensors` or `integers` */
  union {
    lk_tensor *tensor;
    lk_tensor *const *tensors;
    int64_t integer; /* also a bool or a dtype */
    double real;
    const int64_t *integers;
    const char *string;
    lk_device *device;
  } as;
} lk_value;

typedef struct lk_results {
  lk_tensor_list tensors; /* empty for an op whose result is a bool */
  bool truth;
} lk_results;

/* Ops are numbered from 0, and live as long as the process. Those of plug-ins come last. */
LK_EXTERN int lk_op_count(void);
LK_EXTERN const lk_op *lk_op_at(int index);
LK_EXTERN lk_status lk_op_find(const char *name, const lk_op **out);
/* Any thread, for these three. */
LK_EXTERN const char *lk_op_name(const lk_op *op);
LK_EXTERN const char *lk_op_signature(const lk_op *op);
LK_EXTERN const char *lk_op_help(const lk_op *op);

/* Runs any op, as a Lua script's call does: it is recorded for backward, converted by autocast and traced.
 * Free the results with lk_tensor_list_clear(&out->tensors). */
LK_EXTERN lk_status lk_op_call(const lk_op *op, const lk_value *arguments, int count, lk_results *out);
/* The same by name, for an op that gives one tensor. Finding the name costs a little at each call. */
LK_EXTERN lk_status lk_op_apply(const char *name, const lk_value *arguments, int count, lk_tensor **out);

#ifndef __cplusplus
/* LK_APPLY(sum, &y, LK_TENSOR(x), LK_INTEGER(0), LK_NAMED("keepdim", LK_FLAG(true))) */
#define LK_APPLY(name, out, ...)                                                                             \
  lk_op_apply(#name, (lk_value[]){__VA_ARGS__}, (int)(sizeof((lk_value[]){__VA_ARGS__}) / sizeof(lk_value)), \
              out)
#define LK_TENSOR(x) ((lk_value){.kind = LK_VALUE_TENSOR, .as.tensor = (x)})
#define LK_FLAG(x) ((lk_value){.kind = LK_VALUE_BOOL, .as.integer = (x)})
#define LK_INTEGER(x) ((lk_value){.kind = LK_VALUE_INTEGER, .as.integer = (x)})
#define LK_REAL(x) ((lk_value){.kind = LK_VALUE_REAL, .as.real = (x)})
#define LK_STRING(x) ((lk_value){.kind = LK_VALUE_STRING, .as.string = (x)})
#define LK_DTYPE(x) ((lk_value){.kind = LK_VALUE_DTYPE, .as.integer = (x)})
#define LK_DEVICE(x) ((lk_value){.kind = LK_VALUE_DEVICE, .as.device = (x)})
#define LK_TENSORS(array, length) \
  ((lk_value){.kind = LK_VALUE_TENSORS, .count = (length), .as.tensors = (array)})
#define LK_INTEGERS(array, length) \
  ((lk_value){.kind = LK_VALUE_INTEGERS, .count = (length), .as.integers = (array)})
#define LK_NAMED(name, value) lk_value_named(name, value)
#endif

static inline lk_value lk_value_named(const char *name, lk_value value) {
  value.name = name;
  return value;
}

/* Typed forms of the ops full, normal_, linear and mse_loss. They go through lk_op_call. `bias` may be NULL.
 */
typedef int lk_loss_reduction;
enum { LK_LOSS_MEAN, LK_LOSS_SUM, LK_LOSS_NONE };

LK_EXTERN lk_status lk_full(const lk_shape *shape, lk_scalar value, lk_dtype dtype, lk_device *device,
                            lk_tensor **out);
LK_EXTERN lk_status lk_fill_normal(lk_tensor *x, double mean, double deviation);
LK_EXTERN lk_status lk_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out);
LK_EXTERN lk_status lk_mse_loss(lk_tensor *input, lk_tensor *target, lk_loss_reduction reduction,
                                lk_tensor **out);

/* Gradients */

LK_EXTERN bool lk_tensor_requires_grad(const lk_tensor *tensor);
LK_EXTERN lk_status lk_tensor_set_requires_grad(lk_tensor *tensor, bool required);
/* The gradient is borrowed from the tensor, and is NULL if there is none. Setting NULL drops it. */
LK_EXTERN lk_tensor *lk_tensor_grad(const lk_tensor *tensor);
LK_EXTERN lk_status lk_tensor_set_grad(lk_tensor *tensor, lk_tensor *grad);
/* Adds to the gradient of every leaf. `gradient` may be NULL when `output` has one element. */
LK_EXTERN lk_status lk_backward(lk_tensor *output, lk_tensor *gradient, bool retain_graph);
/* Gives the gradients of `inputs` instead, with NULL for one that `output` does not depend on. */
LK_EXTERN lk_status lk_gradients(lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                                 const lk_tensor_list *inputs, lk_tensor_list *out);

/* Scopes. A scope changes a setting until it is closed. Its memory is yours, and must stay where it is
 * meanwhile. Scopes close in the reverse order of their opening. */

typedef struct lk_scope {
  void *reserved[6];
} lk_scope;

/* Whether ops are recorded for backward. */
LK_EXTERN lk_status lk_scope_open_grad(lk_scope *scope, bool enabled);
/* Whether products run in bfloat16, and losses and norms in float32. */
LK_EXTERN lk_status lk_scope_open_autocast(lk_scope *scope, bool enabled);
/* Gradients accumulate on this rank, and the next backward outside the scope averages them all. */
LK_EXTERN lk_status lk_scope_open_no_sync(lk_scope *scope, const lk_reducer *reducer);
LK_EXTERN lk_status lk_scope_close(lk_scope *scope);

/* Each of these opens a scope that lasts until its block ends. */
#define LK_NO_GRAD() LK_BLOCK_SCOPE(lk_no_grad_, lk_scope_open_grad, false)
#define LK_AUTOCAST() LK_BLOCK_SCOPE(lk_autocast_, lk_scope_open_autocast, true)
#define LK_NO_SYNC(reducer) LK_BLOCK_SCOPE(lk_no_sync_, lk_scope_open_no_sync, reducer)
#define LK_BLOCK_SCOPE(scope, open, argument)              \
  __attribute__((cleanup(lk_scope_close))) lk_scope scope; \
  open(&scope, argument)

/* Jobs. A job is a set of processes, its ranks. A process that nothing has launched is a job of one. */

typedef struct lk_launch_options {
  const char *const *command; /* the program of each rank, and its arguments, ending in NULL */
  int ranks;
  int gpus;       /* that the ranks take in turn, or 0 for the CPU */
  double timeout; /* of a collective, in seconds, or 0 for 600 */
  int max_restarts;
  const char *log_dir, *trace_path; /* either may be NULL */
} lk_launch_options;

/* Runs a job on this host to its end, as `lockstep run --no-python` does, and prints the cause if it fails.
 * `exit_status` is 0 if every rank succeeded, 128 + n after signal n, and otherwise 1. */
LK_EXTERN lk_status lk_launch(const lk_launch_options *options, int *exit_status);

LK_EXTERN int lk_job_rank(void);
/* If another launcher started the ranks, this waits for them to meet, and is -1 if they cannot. */
LK_EXTERN int lk_job_size(void);
/* The device on which this rank should compute. */
LK_EXTERN lk_status lk_job_device(lk_device **out);
/* Call this before a successful exit. It completes this rank's collectives. On the last rank to call it, it
 * fails if the ranks have ended with different parameters. */
LK_EXTERN lk_status lk_job_finish(void);
/* Call these two before any other exit. The first hands the cause to the launcher. If there is none it
 * returns false, and you should print the cause. The second stops what this rank has queued on GPUs. */
LK_EXTERN bool lk_job_report_failure(const char *report);
LK_EXTERN void lk_job_abort(void);

/* Collectives. Ranks that disagree about a call get an error that says how. */

/* A group is a set of ranks, and lives as long as the process. */
LK_EXTERN lk_status lk_group_world(lk_group **out);
/* Every rank of the job calls this, whether or not it is a member. */
LK_EXTERN lk_status lk_group_new(const int64_t *ranks, int64_t count, lk_group **out);
/* Any thread, for these two. The index is this rank's place in the group, or -1. */
LK_EXTERN int lk_group_size(const lk_group *group);
LK_EXTERN int lk_group_index(const lk_group *group);

typedef int lk_collective_kind;
enum {
  LK_BARRIER,    /* takes no tensor */
  LK_ALL_REDUCE, /* in place */
  LK_BROADCAST,  /* in place, from the peer */
  LK_REDUCE,     /* in place on the peer */
  LK_ALL_GATHER, /* joins the ranks' rows, and is differentiable */
  LK_GATHER,     /* the same, on the peer alone */
  LK_SCATTER,    /* only the peer needs a tensor */
  LK_REDUCE_SCATTER,
  LK_ALL_TO_ALL,
  LK_SEND,
  LK_RECV /* in place */
};

typedef int lk_reduce_op;
enum { LK_SUM, LK_AVG, LK_MAX_OP, LK_MIN_OP, LK_PRODUCT };

typedef struct lk_request {
  lk_collective_kind kind;
  lk_tensor *tensor;
  lk_reduce_op op;
  int64_t peer; /* the source or the destination, as a rank of the job */
} lk_request;

/* Runs a collective. `result` may be NULL. It takes the new tensor of a collective that is not in place. */
LK_EXTERN lk_status lk_collective(lk_group *group, const lk_request *request, lk_tensor **result);
/* The same in two halves. Between them, using the tensor is an error. */
LK_EXTERN lk_status lk_collective_start(lk_group *group, const lk_request *request, lk_work **out);
LK_EXTERN lk_status lk_work_wait(lk_work *work, lk_tensor **result);
/* Any thread. */
LK_EXTERN void lk_work_release(lk_work *work);

/* The reducer averages gradients over a group while backward runs. It also compares the ranks' copies of each
 * parameter, its replicas, and fails the backward on every rank if they have come to differ. */

typedef struct lk_reducer_options {
  lk_group *group;          /* or NULL for the whole job */
  size_t bucket_bytes;      /* or 0 for 25 MiB */
  bool allow_unsynced_step; /* the replicas may differ, and a step may use gradients that are not averaged */
  bool find_unused_parameters; /* a parameter may get no gradient */
  bool static_graph;           /* the same, but each rank must always use the same parameters */
  bool check_finite;           /* a NaN or an infinity fails the backward that makes it, not just the step */
  bool allow_nonfinite_step;   /* it fails neither */
  bool averages_ranks;         /* each rank's loss has equal weight, whatever the counts of its means */
} lk_reducer_options;

typedef struct lk_reducer_stats {
  uint64_t reductions, rebuilds, backwards;
  double backward_seconds; /* in backwards that reduced, until the last bucket started */
  double wait_seconds;     /* after that, waiting for the buckets */
} lk_reducer_stats;

/* Every rank gives the same leaves, in the same order and with equal values. Messages use the names.
 * `options` may be NULL. */
LK_EXTERN lk_status lk_reducer_new(const lk_tensor_list *parameters, const char *const *names,
                                   const lk_reducer_options *options, lk_reducer **out);
/* Any thread. */
LK_EXTERN void lk_reducer_release(lk_reducer *reducer);
/* Gives an alias of a model's output. A backward that passes through it averages the gradients. */
LK_EXTERN lk_status lk_reducer_tag(lk_reducer *reducer, lk_tensor *output, lk_tensor **out);
/* A collective that averages the gradients which have accumulated or been set, with no backward. */
LK_EXTERN lk_status lk_reducer_sync(lk_reducer *reducer);
LK_EXTERN lk_reducer_stats lk_reducer_get_stats(const lk_reducer *reducer);

/* Optimizers. The settings come with each step, so that a schedule can change them. They mean what PyTorch's
 * do. */

typedef struct lk_sgd_settings {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
} lk_sgd_settings;

typedef struct lk_adam_settings {
  double lr, beta1, beta2, eps, weight_decay; /* there are no defaults; 0.9, 0.999 and 1e-8 are usual */
  bool decoupled;                             /* makes it AdamW */
} lk_adam_settings;

/* What an optimizer holds for one parameter. A tensor is NULL until a step needs it. */
typedef struct lk_optimizer_state {
  int64_t steps;
  lk_tensor *moment[2]; /* the first is SGD's momentum */
  lk_tensor *master;    /* the float32 weights of a 16-bit parameter */
} lk_optimizer_state;

LK_EXTERN lk_status lk_optimizer_new(const lk_tensor_list *parameters, lk_optimizer **out);
/* Any thread. */
LK_EXTERN void lk_optimizer_free(lk_optimizer *optimizer);
/* A parameter with no gradient is left alone. A step changes nothing, and fails, if a reducer's parameter has
 * a gradient that has not been averaged or is not finite. */
LK_EXTERN lk_status lk_optimizer_step_sgd(lk_optimizer *optimizer, const lk_sgd_settings *settings);
LK_EXTERN lk_status lk_optimizer_step_adam(lk_optimizer *optimizer, const lk_adam_settings *settings);
LK_EXTERN lk_status lk_optimizer_zero_grad(lk_optimizer *optimizer);
/* The tensors are borrowed from the optimizer, and copied into it. */
LK_EXTERN lk_status lk_optimizer_get_state(const lk_optimizer *optimizer, int64_t parameter,
                                           lk_optimizer_state *out);
LK_EXTERN lk_status lk_optimizer_set_state(lk_optimizer *optimizer, int64_t parameter,
                                           const lk_optimizer_state *state);

/* Files. An archive is the named tensors of a safetensors file. */

/* Replaces the file whole, or leaves it as it was. */
LK_EXTERN lk_status lk_archive_save(const char *path, const lk_tensor_list *tensors,
                                    const char *const *names);
LK_EXTERN lk_status lk_archive_load(const char *path, lk_device *device, lk_archive **out);
LK_EXTERN lk_status lk_archive_get(const lk_archive *archive, const char *name, lk_tensor **out);
/* Any thread, for these three. The name is borrowed, and is NULL past the end. */
LK_EXTERN int64_t lk_archive_count(const lk_archive *archive);
LK_EXTERN const char *lk_archive_name(const lk_archive *archive, int64_t index);
LK_EXTERN void lk_archive_free(lk_archive *archive);

/* New ops, from a program or from a plug-in. Your functions report a failure through LK_FAIL or LK_TRY. */

/* What your op's functions are given. */
typedef struct lk_call {
  /* One for each parameter, in order, with defaults filled in. A number is LK_VALUE_REAL, a list of integers
   * is LK_VALUE_INTEGERS, and a dtype or a device has its own kind, however the caller gave it. */
  const lk_value *in;
  void *context; /* the definition's */
  /* These are for backward only. */
  lk_tensor *grad;    /* of the result. Do not write to it */
  lk_tensor *result;  /* NULL unless the definition says that it is needed */
  const bool *wanted; /* for each parameter, whether anything uses its gradient */
} lk_call;

typedef struct lk_op_definition {
  const char *name;      /* lower-case letters, digits and underscores. A last underscore means "in place" */
  const char *signature; /* with at most 8 parameters, and the result "tensor" or "tensor, tensor" */
  const char *help;
  /* Sets out[0], and out[1] for a second result. */
  lk_status (*forward)(const lk_call *call, lk_tensor **out);
  /* Sets grads[i] for each parameter that is wanted. Both functions then run with gradients and autocast off.
   * An op that has one gives one tensor, takes at most 5 and no list of them, and is not in place.
   * If it is NULL, forward must compute its result with other ops, from which the gradient follows. */
  lk_status (*backward)(const lk_call *call, lk_tensor **grads);
  bool backward_needs_result;
  void *context;
} lk_op_definition;

/* The definition and its strings are copied. */
LK_EXTERN lk_status lk_op_define(const lk_op_definition *definition);

/* A kernel is the code of one computation, for one type of device and one dtype. `arguments` means whatever
 * it and its op agree on. On a GPU it selects lk_device_index(device), and queues work on
 * lk_device_stream(device). */
typedef lk_status (*lk_kernel_function)(lk_device *device, const void *arguments);

/* The type is "cpu" or "cuda". Defining a kernel for a GPU does not need one. */
LK_EXTERN lk_status lk_kernel_define(const char *name, const char *device_type, lk_dtype dtype,
                                     lk_kernel_function run);
/* Runs the kernel that was defined for this device and dtype, or fails and says that there is none. */
LK_EXTERN lk_status lk_kernel_launch(const char *name, lk_device *device, lk_dtype dtype,
                                     const void *arguments);

/* A plug-in is a shared library that has this function, which defines its ops and kernels. */
__attribute__((visibility("default"))) lk_status lk_plugin_init(void);
/* Loads a plug-in for good, and calls that function once. If it fails, none of its definitions remains. */
LK_EXTERN lk_status lk_plugin_load(const char *path);

#ifdef __cplusplus
}
#endif
#endif
