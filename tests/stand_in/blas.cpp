// cuBLASLt's product, by its manual. The descriptors are the real library's.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>

#include "stand_in.hpp"

namespace stand_in {
namespace {

constexpr size_t kBlasWorkspace = 1000;

/// The real library refuses a value of the wrong size.
#define READ(Type, function, descriptor, which)                                             \
  [&] {                                                                                     \
    Type value{};                                                                           \
    size_t size = 0;                                                                        \
    const auto get = reinterpret_cast<decltype(&function)>(dlsym(RTLD_DEFAULT, #function)); \
    REQUIRE(get(descriptor, which, &value, sizeof(value), &size) == CUBLAS_STATUS_SUCCESS); \
    return value;                                                                           \
  }()
#define OF_LAYOUT(Type, name) \
  READ(Type, cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_##name)
#define OF_OPERATION(name) \
  READ(int32_t, cublasLtMatmulDescGetAttribute, operation, CUBLASLT_MATMUL_DESC_##name)
#define OF_PREFERENCE(name) \
  READ(uint32_t, cublasLtMatmulPreferenceGetAttribute, preference, CUBLASLT_MATMUL_PREF_##name)

/// [batches, rows, columns], after the operation.
Strided matrices(cublasLtMatrixLayout_t layout, int32_t operation, const void* data) {
  const auto type = static_cast<cudaDataType>(OF_LAYOUT(uint32_t, TYPE));
  const Strided all{
      type == CUDA_R_32F       ? Type::Float
      : type == CUDA_R_16F     ? Type::Half
      : type == CUDA_R_16BF    ? Type::Brain
      : type == CUDA_R_8F_E4M3 ? Type::E4M3
                               : Type::E5M2,
      const_cast<void*>(data),
      {OF_LAYOUT(int32_t, BATCH_COUNT), OF_LAYOUT(int64_t, ROWS), OF_LAYOUT(int64_t, COLS)},
      {OF_LAYOUT(int64_t, STRIDED_BATCH_OFFSET), 1, OF_LAYOUT(int64_t, LD)}};
  REQUIRE(OF_LAYOUT(int32_t, ORDER) == CUBLASLT_ORDER_COL && all.strides[2] >= all.shape[1]);
  return operation == CUBLAS_OP_T ? all.permuted({0, 2, 1}) : all;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const Call call;
  REQUIRE(!is_capturing());
  *handle = reinterpret_cast<cublasLtHandle_t>(new char);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return Call(), delete reinterpret_cast<char*>(handle), CUBLAS_STATUS_SUCCESS;
}

/// The algorithm that it gives holds the alignments that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t left,
                                              cublasLtMatrixLayout_t right,
                                              cublasLtMatrixLayout_t added,
                                              cublasLtMatrixLayout_t result,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
  const Call call;
  const Strided a = matrices(left, OF_OPERATION(TRANSA), nullptr),
                b = matrices(right, OF_OPERATION(TRANSB), nullptr);
  const Strided d = matrices(result, CUBLAS_OP_N, nullptr);
  REQUIRE(added == result && a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1]);
  REQUIRE(d.shape == (std::vector{a.shape[0], a.shape[1], b.shape[2]}));
  if (a.type >= Type::E4M3) {
    REQUIRE(b.type >= Type::E4M3 && (a.type == Type::E4M3 || b.type == Type::E4M3) &&
            d.type <= Type::Brain);
    REQUIRE(OF_OPERATION(TRANSA) == CUBLAS_OP_T && OF_OPERATION(TRANSB) == CUBLAS_OP_N);
    if (a.strides[1] % 16 != 0 || b.strides[2] % 16 != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  } else {
    REQUIRE(a.type == b.type && (d.type == a.type || d.type == Type::Float));
  }
  REQUIRE(OF_OPERATION(COMPUTE_TYPE) == CUBLAS_COMPUTE_32F || a.type == Type::Float);
  *found = {{{OF_PREFERENCE(MIN_ALIGNMENT_A_BYTES), OF_PREFERENCE(MIN_ALIGNMENT_B_BYTES),
              OF_PREFERENCE(MIN_ALIGNMENT_D_BYTES), OF_PREFERENCE(MIN_ALIGNMENT_C_BYTES)}},
            kBlasWorkspace,
            CUBLAS_STATUS_SUCCESS,
            1,
            {}};
  *count = is("no_libraries") ? 0 : 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* left_data, cublasLtMatrixLayout_t left,
                              const void* right_data, cublasLtMatrixLayout_t right,
                              const void* beta, const void* added_data,
                              cublasLtMatrixLayout_t added, void* result_data,
                              cublasLtMatrixLayout_t result, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t bytes, cudaStream_t stream) {
  const Call call;
  const Strided a = matrices(left, OF_OPERATION(TRANSA), left_data),
                b = matrices(right, OF_OPERATION(TRANSB), right_data);
  const Strided d = matrices(result, CUBLAS_OP_N, result_data);
  a.require(algorithm->data[0]);
  b.require(algorithm->data[1]);
  d.require(algorithm->data[2]);
  require_memory(workspace, bytes, 256);
  REQUIRE(bytes >= kBlasWorkspace && *static_cast<const float*>(alpha) == 1);
  const bool has_residual = *static_cast<const float*>(beta) == 1;
  REQUIRE(has_residual || *static_cast<const float*>(beta) == 0);
  const Strided c = matrices(added, CUBLAS_OP_N, added_data);
  c.require(algorithm->data[3]);
  count("residuals", has_residual ? 1 : 0);
  count(a.type >= Type::E4M3 ? "fp8 products" : "products");
  const Strided bias{
      d.type,
      READ(void*, cublasLtMatmulDescGetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER),
      d.shape,
      {0, 1, 0}};
  const bool has_bias = OF_OPERATION(EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
  if (has_bias) require_memory(bias.data, d.shape[1] * (d.type == Type::Float ? 4 : 2), 16);
  count("biases", has_bias ? 1 : 0);
  if (is("dry")) return queue(stream, [] {}), CUBLAS_STATUS_SUCCESS;
  queue(stream, [=, tf32 = OF_OPERATION(COMPUTE_TYPE) == CUBLAS_COMPUTE_32F_FAST_TF32] {
    const int64_t rows = a.shape[1], depth = a.shape[2], columns = b.shape[2];
    std::vector<float> sums(a.shape[0] * rows * columns);
    // So any overlap of what is written with what is read shows. Only C may be D.
    std::memset(workspace, 0xFF, bytes);
    if (!has_residual || c.data != d.data) d.write(sums);
    if (has_residual) sums = c.read();
    if (has_bias) std::ranges::transform(sums, bias.read(), sums.begin(), std::plus());
    const std::vector<float> x = a.read(tf32), y = b.read(tf32);
    for (int64_t i = 0; i < a.shape[0]; ++i)
      multiply(&x[i * rows * depth], &y[i * depth * columns], &sums[i * rows * columns], rows,
               depth, columns);
    d.write(sums);
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
