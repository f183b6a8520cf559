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
  const void *bias = nullptr;
};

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
  const void *bias;
  bool in_tf32;

  double rounded(double factor) const { return in_tf32 ? to_tf32(factor) : factor; }

  void run(int64_t batch) const {
    int64_t m = d.rows(), depth = a.columns();
    std::vector<double> left((size_t)(m * depth)), column;
    for (int64_t k = 0; k < depth; k++) {
      for (int64_t i = 0; i < m; i++) left[(size_t)(k * m + i)] = rounded(a.at(batch, i, k));
    }
    for (int64_t j = 0; j < d.columns(); j++) {
      column.assign((size_t)m, 0);
      for (int64_t k = 0; k < depth; k++) {
        double factor = rounded(b.at(batch, k, j));
        for (int64_t i = 0; i < m; i++) column[(size_t)i] += left[(size_t)(k * m + i)] * factor;
      }
      for (int64_t i = 0; i < m; i++) {
        double extra = (beta != 0 ? beta * c.at(batch, i, j) : 0) + (bias ? load(d.layout.type, bias, i) : 0);
        store(d.layout.type, const_cast<void *>(d.data), d.index(batch, i, j),
              alpha * column[(size_t)i] + extra);
      }
    }
  }
};

void check_operand(const Operand &operand, const Layout &result, uint32_t alignment, const char *role) {
  const Layout &layout = operand.layout;
  SIM_REQUIRE(layout.type == result.type && layout.batch == result.batch,
              "%s differs from D in type or batch", role);
  SIM_REQUIRE(layout.rows > 0 && layout.columns > 0 && layout.leading >= layout.rows,
              "%s has an impossible layout", role);
  SIM_REQUIRE((uintptr_t)operand.data % alignment == 0, "%s is less aligned than the heuristic was told",
              role);
  memory::require_on_device(current_device(), operand.data, layout.bytes(), role);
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
  bool wide = result.type == CUDA_R_64F;
  SIM_REQUIRE((p.in_tf32 ? result.type == CUDA_R_32F
                         : description.compute == (wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F)) &&
                  description.scale == (wide ? CUDA_R_64F : CUDA_R_32F),
              "the product would be computed at the wrong precision");
  SIM_REQUIRE(description.epilogue == (p.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT),
              "the epilogue and the bias do not agree");
  if (!p.bias) return;
  SIM_REQUIRE((uintptr_t)p.bias % promised.alignment[3] == 0, "the bias is less aligned than matrix D");
  memory::require_on_device(current_device(), p.bias, (size_t)result.rows * result.element_bytes(),
                            "the bias");
}

bool is_declined(const Description &description, const Layout &result, const Preference &promised) {
  return (declines("epilogue") && description.epilogue != CUBLASLT_EPILOGUE_DEFAULT) ||
         (declines("unaligned") && *std::min_element(promised.alignment, promised.alignment + 4) < 16) ||
         (declines("16-bit") && result.element_bytes() == 2);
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
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t result,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
  Call call;
  trace("cublasLtMatmulAlgoGetHeuristic");
  if (requested <= 0) return CUBLAS_STATUS_INVALID_VALUE;
  *count = behind<Layout>(result).columns <= settings().most_rows; /* the rows of its transpose */
  if (!declines("late") &&
      is_declined(behind<Description>(operation), behind<Layout>(result), behind<Preference>(preference)))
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
  if (is_declined(description, behind<Layout>(d_layout), promised)) return CUBLAS_STATUS_NOT_SUPPORTED;
  Product product = {{a, behind<Layout>(a_layout), description.transpose_a == CUBLAS_OP_T},
                     {b, behind<Layout>(b_layout), description.transpose_b == CUBLAS_OP_T},
                     {c, behind<Layout>(c_layout), false},
                     {d, behind<Layout>(d_layout), false},
                     load(description.scale, alpha, 0),
                     is_wrong(Library::blas) ? 0 : load(description.scale, beta, 0),
                     description.bias,
                     description.compute == CUBLAS_COMPUTE_32F_FAST_TF32};
  check_product(product, description, promised);
  enqueue_work(stream, [product] {
    for (int64_t batch = 0; batch < product.d.layout.batch; batch++) product.run(batch);
  });
  return CUBLAS_STATUS_SUCCESS;
}
