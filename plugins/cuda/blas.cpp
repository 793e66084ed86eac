// GEMM through cuBLASLt. The library is column-major and our C is row-major, so it is asked for C^T
// = B^T * A^T. That is why A and B are swapped in every call.
#include <cublasLt.h>

#include "driver.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr uint64_t kLargestBlasWorkspace = 32 << 20;

void check_blas(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(std::string(call) + " failed: " + cublasLtGetStatusString(status));
}

cudaDataType blas_type(DType dtype) {
  switch (dtype) {
    case DType::Float16: return CUDA_R_16F;
    case DType::BFloat16: return CUDA_R_16BF;
    case DType::Float8E4M3FN: return CUDA_R_8F_E4M3;
    case DType::Float8E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

class Matmul : public Routine {
 public:
  Matmul(const MatmulSpec& spec, Stream stream, std::shared_ptr<void> handle)
      : stream_(stream),
        handle_(std::move(handle)),
        has_bias_(spec.has_bias),
        has_residual_(spec.has_residual) {
    const cublasComputeType_t compute =
        spec.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    check_blas(cublasLtMatmulDescInit(&operation_, compute, CUDA_R_32F), "cublasLtMatmulDescInit");
    for (const auto& [which, by_rows] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, spec.b.by_rows),
                                         {CUBLASLT_MATMUL_DESC_TRANSB, spec.a.by_rows}}) {
      set_option(which, int32_t{by_rows ? CUBLAS_OP_N : CUBLAS_OP_T});
    }
    if (has_bias_) {
      set_option(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
      // The heuristic takes the bias's alignment from this pointer, which it never follows.
      set_option(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{kDeviceAlignment});
    }
    describe(a_, spec.a, spec.batches, spec.rows, spec.depth);
    describe(b_, spec.b, spec.batches, spec.depth, spec.columns);
    describe(c_, spec.c, spec.batches, spec.rows, spec.columns);
  }

  /// Takes the heuristic's first algorithm. Returns false if there is none.
  bool choose_algorithm(const MatmulSpec& spec) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, which, &value, sizeof(value)),
                 "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kLargestBlasWorkspace);
    // The other split-K reduction schemes round the partial sums, or are not deterministic.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, spec.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, spec.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, spec.c.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, spec.c.alignment);
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle(), &operation_, &b_, &a_, &c_, &c_, &preference, 1, &chosen_, &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
    workspace_bytes = chosen_.workspaceSize;
    return count > 0 && chosen_.state == CUBLAS_STATUS_SUCCESS;
  }

  void run(std::span<void* const> operands, void* workspace) override {
    const Current current(stream_.context);
    const float alpha = 1, beta = has_residual_ ? 1 : 0;
    const void* added = has_residual_ ? operands.back() : operands[2];
    if (has_bias_) set_option(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[3]);
    check_blas(cublasLtMatmul(handle(), &operation_, &alpha, operands[1], &b_, operands[0], &a_,
                              &beta, added, &c_, operands[2], &c_, &chosen_.algo, workspace,
                              workspace_bytes, stream_.handle),
               "cublasLtMatmul");
  }

 private:
  cublasLtHandle_t handle() const { return static_cast<cublasLtHandle_t>(handle_.get()); }

  template <class T>
  void set_option(cublasLtMatmulDescAttributes_t which, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&operation_, which, &value, sizeof(T)),
               "cublasLtMatmulDescSetAttribute");
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const MatmulSpec::Matrix& matrix,
                       int64_t batches, int64_t rows, int64_t columns) {
    check_blas(
        cublasLtMatrixLayoutInit(&layout, blas_type(matrix.dtype), matrix.by_rows ? columns : rows,
                                 matrix.by_rows ? rows : columns, matrix.pitch),
        "cublasLtMatrixLayoutInit");
    const auto set = [&](cublasLtMatrixLayoutAttribute_t which, auto value) {
      check_blas(cublasLtMatrixLayoutSetAttribute(&layout, which, &value, sizeof(value)),
                 "cublasLtMatrixLayoutSetAttribute");
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }

  Stream stream_;
  std::shared_ptr<void> handle_;
  bool has_bias_, has_residual_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, c_{};
  cublasLtMatmulHeuristicResult_t chosen_{};
};

}  // namespace

std::unique_ptr<Routine> make_routine(const MatmulSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle) {
  if (!handle) {
    cublasLtHandle_t made = nullptr;
    check_blas(cublasLtCreate(&made), "cublasLtCreate");
    handle = owned(stream.context, made, cublasLtDestroy);
  }
  auto routine = std::make_unique<Matmul>(spec, stream, handle);
  return routine->choose_algorithm(spec) ? std::move(routine) : nullptr;
}

}  // namespace onnxgrad::cuda
