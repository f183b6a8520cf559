/* A stand-in for cuBLASLt: plain column-major loops that check their arguments as the documentation asks. */
#include "declines.hpp"
#include "elements.hpp"
#include "memory.hpp"
#include "runtime.hpp"
#include "settings.hpp"
#include "streams.hpp"
#include "wrong.hpp"

#include <algorithm>
#include <cstring>
#include <cublasLt.h>
#include <vector>

using namespace sim;

struct cublasLtContext {
  int device;
};

namespace {

struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  size_t element_bytes() const { return size_of(type); }
  size_t bytes() const {
    return (size_t)((batch - 1) * batch_stride + (columns - 1) * leading + rows) * element_bytes();
  }
};

struct Description {
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void *bias = nullptr, *aux = nullptr;
  int64_t aux_leading = 0;

  bool adds_bias() const { return epilogue & CUBLASLT_EPILOGUE_BIAS; }
  bool applies_gelu() const { return (epilogue & ~CUBLASLT_EPILOGUE_BIAS) == CUBLASLT_EPILOGUE_GELU_AUX; }
  bool applies_slope() const { return epilogue == CUBLASLT_EPILOGUE_DGELU; }
  bool sums_b() const { return epilogue == CUBLASLT_EPILOGUE_BGRADB; }
};

/* The documentation gives GELU as this approximation. */
double gelu(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

double gelu_slope(double x) {
  constexpr double step = 1e-5;
  return (gelu(x + step) - gelu(x - step)) / (2 * step);
}

/* The algorithm that the heuristic returns is a copy of this, and relies on all that it promises. */
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignment[4] = {256, 256, 256, 256};
};
static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

template <typename Object, typename Handle> Object &behind(Handle handle) {
  return *reinterpret_cast<Object *>(handle);
}

template <typename Handle, typename Object> cublasStatus_t create(Handle *out, const Object &object) {
  *out = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object, typename Handle> cublasStatus_t destroy(Handle handle) {
  delete &behind<Object>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Field> cublasStatus_t set(Field &field, const void *value, size_t bytes) {
  if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

/* op(matrix), as the product sees it. */
struct Operand {
  const void *data;
  Layout layout;
  bool transposed;

  int64_t rows() const { return transposed ? layout.columns : layout.rows; }
  int64_t columns() const { return transposed ? layout.rows : layout.columns; }
  int64_t index(int64_t batch, int64_t i, int64_t j) const {
    return batch * layout.batch_stride + (transposed ? i * layout.leading + j : j * layout.leading + i);
  }
  double at(int64_t batch, int64_t i, int64_t j) const { return load(layout.type, data, index(batch, i, j)); }
};

struct Product {
  Operand a, b, c, d;
  double alpha, beta;
  Description how;
  bool in_tf32;

  double rounded(double factor) const { return in_tf32 ? to_tf32(factor) : factor; }

  double after_epilogue(double value, int64_t i, int64_t j) const {
    if (how.adds_bias()) value += load(d.layout.type, how.bias, i);
    int64_t at = j * how.aux_leading + i;
    if (how.applies_slope()) return value * gelu_slope(load(d.layout.type, how.aux, at));
    if (!how.applies_gelu()) return value;
    store(d.layout.type, how.aux, at, value);
    return is_wrong(Library::epilogues) ? value : gelu(value);
  }

  void run(int64_t batch) const {
    int64_t m = d.rows(), depth = a.columns();
    std::vector<double> left((size_t)(m * depth)), column;
    for (int64_t k = 0; k < depth; k++) {
      for (int64_t i = 0; i < m; i++) left[(size_t)(k * m + i)] = rounded(a.at(batch, i, k));
    }
    for (int64_t j = 0; j < d.columns(); j++) {
      column.assign((size_t)m, 0);
      double sum = 0;
      for (int64_t k = 0; k < depth; k++) {
        double factor = rounded(b.at(batch, k, j));
        sum += factor;
        for (int64_t i = 0; i < m; i++) column[(size_t)i] += left[(size_t)(k * m + i)] * factor;
      }
      if (how.sums_b()) store(d.layout.type, how.bias, j, is_wrong(Library::epilogues) ? 0 : sum);
      for (int64_t i = 0; i < m; i++) {
        double kept = beta != 0 ? beta * c.at(batch, i, j) : 0;
        store(d.layout.type, const_cast<void *>(d.data), d.index(batch, i, j),
              after_epilogue(alpha * column[(size_t)i] + kept, i, j));
      }
    }
  }
};

void check_operand(const Operand &operand, const Layout &result, uint32_t alignment, const char *role) {
  const Layout &layout = operand.layout;
  SIM_REQUIRE(layout.batch == result.batch, "%s differs from D in its batch", role);
  SIM_REQUIRE(layout.rows > 0 && layout.columns > 0 && layout.leading >= layout.rows,
              "%s has an impossible layout", role);
  SIM_REQUIRE((uintptr_t)operand.data % alignment == 0, "%s is less aligned than the heuristic was told",
              role);
  memory::require_on_device(current_device(), operand.data, layout.bytes(), role);
}

void check_side_array(const void *data, int64_t elements, const Layout &result, uint32_t alignment,
                      const char *role) {
  SIM_REQUIRE((uintptr_t)data % alignment == 0, "%s is less aligned than matrix D", role);
  memory::require_on_device(current_device(), data, (size_t)elements * result.element_bytes(), role);
}

void check_epilogue(const Product &p, uint32_t alignment) {
  const Description &how = p.how;
  const Layout &result = p.d.layout;
  bool has_aux = how.applies_gelu() || how.applies_slope();
  SIM_REQUIRE(has_aux || how.sums_b() || how.epilogue == CUBLASLT_EPILOGUE_BIAS ||
                  how.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
              "epilogue %u is not simulated", how.epilogue);
  SIM_REQUIRE((how.adds_bias() || how.sums_b()) == (how.bias != nullptr) && has_aux == (how.aux != nullptr),
              "the epilogue and its arrays do not agree");
  SIM_REQUIRE(result.batch == 1 || !(has_aux || how.sums_b()), "that epilogue is not simulated for a batch");
  SIM_REQUIRE(!how.sums_b() || p.b.transposed, "the gradient of a bias is simulated only for a transposed B");
  if (how.bias)
    check_side_array(how.bias, how.sums_b() ? result.columns : result.rows, result, alignment, "the bias");
  if (!has_aux) return;
  SIM_REQUIRE(how.aux_leading % 8 == 0 && how.aux_leading >= result.rows,
              "the leading dimension of GELU's input must be a multiple of 8, and cover the rows of D");
  check_side_array(how.aux, (result.columns - 1) * how.aux_leading + result.rows, result, alignment,
                   "GELU's input");
}

void check_product(const Product &p, const Description &description, const Preference &promised) {
  const Layout &result = p.d.layout;
  check_operand(p.a, result, promised.alignment[0], "matrix A");
  check_operand(p.b, result, promised.alignment[1], "matrix B");
  check_operand(p.c, result, promised.alignment[2], "matrix C");
  check_operand(p.d, result, promised.alignment[3], "matrix D");
  SIM_REQUIRE(p.a.rows() == p.d.rows() && p.a.columns() == p.b.rows() && p.b.columns() == p.d.columns() &&
                  p.c.rows() == p.d.rows() && p.c.columns() == p.d.columns(),
              "the matrices' sizes do not agree");
  bool widens = p.a.layout.element_bytes() == 2 && result.type == CUDA_R_32F;
  SIM_REQUIRE(p.a.layout.type == p.b.layout.type && p.c.layout.type == result.type &&
                  (widens || p.a.layout.type == result.type),
              "the matrices' types are not a combination that cuBLASLt has");
  bool wide = result.type == CUDA_R_64F;
  SIM_REQUIRE((p.in_tf32 ? p.a.layout.type == CUDA_R_32F
                         : description.compute == (wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F)) &&
                  description.scale == (wide ? CUDA_R_64F : CUDA_R_32F),
              "the product would be computed at the wrong precision");
  check_epilogue(p, promised.alignment[3]);
}

bool is_declined(const Description &description, const Layout &factor, const Layout &result,
                 const Preference &promised) {
  return (declines("epilogue") && description.epilogue != CUBLASLT_EPILOGUE_DEFAULT) ||
         (declines("large-fused") && result.columns > 64 &&
          (description.aux || description.sums_b() || factor.type != result.type)) ||
         (declines("unaligned") && *std::min_element(promised.alignment, promised.alignment + 4) < 16) ||
         (declines("16-bit") && factor.element_bytes() == 2);
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *out) {
  return create(out, cublasLtContext{current_device()});
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE
             ? "an unsupported value or parameter was passed to the function"
             : "the requested functionality is not supported";
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *out, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return create(out, Layout{type, (int64_t)rows, (int64_t)columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void *value,
                                                size_t bytes) {
  auto &layout = behind<Layout>(handle);
  switch (attribute) {
  case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set(layout.batch, value, bytes);
  case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return set(layout.batch_stride, value, bytes);
  default: die("layout attribute %d is not simulated", attribute);
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *out, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return create(out, Description{compute, scale});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy<Description>(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute, const void *value,
                                              size_t bytes) {
  auto &description = behind<Description>(handle);
  switch (attribute) {
  case CUBLASLT_MATMUL_DESC_TRANSA: return set(description.transpose_a, value, bytes);
  case CUBLASLT_MATMUL_DESC_TRANSB: return set(description.transpose_b, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(description.epilogue, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return set(description.aux, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return set(description.aux_leading, value, bytes);
  case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(description.bias, value, bytes);
  default: die("matmul attribute %d is not simulated", attribute);
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *out) {
  return create(out, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
  auto &preference = behind<Preference>(handle);
  switch (attribute) {
  case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(preference.workspace_bytes, value, bytes);
  case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(preference.reduction_schemes, value, bytes);
  case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(preference.alignment[0], value, bytes);
  case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(preference.alignment[1], value, bytes);
  case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(preference.alignment[2], value, bytes);
  case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(preference.alignment[3], value, bytes);
  default: die("preference %d is not simulated", attribute);
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t factor, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t result,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
  Call call;
  trace("cublasLtMatmulAlgoGetHeuristic");
  if (requested <= 0) return CUBLAS_STATUS_INVALID_VALUE;
  *count = behind<Layout>(result).columns <= settings().most_rows; /* the rows of its transpose */
  if (!declines("late") && is_declined(behind<Description>(operation), behind<Layout>(factor),
                                       behind<Layout>(result), behind<Preference>(preference)))
    *count = 0;
  /* The library has two ways of finding nothing. */
  if (*count == 0) return roll(2) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  results[0] = {};
  results[0].workspaceSize = behind<Preference>(preference).workspace_bytes;
  std::memcpy(&results[0].algo, preference, sizeof(Preference));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  Call call;
  trace("cublasLtMatmul");
  require_current(stream, "cublasLtMatmul");
  SIM_REQUIRE(handle->device == current_device(), "a cuBLASLt handle was used on another device");
  Preference promised;
  std::memcpy(static_cast<void *>(&promised), algorithm, sizeof promised);
  if (workspace_bytes < promised.workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;
  memory::require_on_device(current_device(), workspace, workspace_bytes, "the workspace");

  const auto &description = behind<Description>(operation);
  if (is_declined(description, behind<Layout>(a_layout), behind<Layout>(d_layout), promised))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  Product product = {{a, behind<Layout>(a_layout), description.transpose_a == CUBLAS_OP_T},
                     {b, behind<Layout>(b_layout), description.transpose_b == CUBLAS_OP_T},
                     {c, behind<Layout>(c_layout), false},
                     {d, behind<Layout>(d_layout), false},
                     load(description.scale, alpha, 0),
                     is_wrong(Library::blas) ? 0 : load(description.scale, beta, 0),
                     description,
                     description.compute == CUBLAS_COMPUTE_32F_FAST_TF32};
  check_product(product, description, promised);
  enqueue_work(stream, [product] {
    for (int64_t batch = 0; batch < product.d.layout.batch; batch++) product.run(batch);
  });
  return CUBLAS_STATUS_SUCCESS;
}
