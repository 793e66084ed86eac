// QuantizedMatMul, for 4-bit weights W[N, K]. The blocked GEMM unpacks them as it packs B, and a
// few rows of A take dot products with the codes themselves. So W is never held as floats.
#include "cpu/gemm/matmul.hpp"
#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

class QuantizedOperands : public MatmulOperands {
 public:
  explicit QuantizedOperands(const KernelSpec& spec)
      : MatmulOperands(spec),
        inputs_(spec.launch.inputs),
        form_(std::get<ir::Quantization>(spec.launch.attributes)) {
    microkernel = Microkernel::best(spec.simd, {m, n, k}, inputs_[0].dtype == DType::BFloat16);
  }

  /// Without strides, it is neither read in place nor prefetched.
  Matrix b_rows(const Frame& /*frame*/, int64_t /*batch*/, int64_t first) const override {
    return {DType::UInt8, this, {k - first, n, 0, 0}};
  }

  /// The blocks that cover `along` K, of those rows of W.
  Nibbles nibbles(const Frame& frame, Range rows, Range along) const {
    const int64_t pitch = inputs_[2].shape[1], first = along.first / form_.block,
                  place = rows.first * pitch + first, zero_stride = inputs_[3].repeats() ? 0 : 1;
    return {frame.at<uint8_t>(inputs_[1]) + place * form_.block / 2,
            frame.at<float>(inputs_[2]) + place,
            frame.at<float>(inputs_[3]) + place * zero_stride,
            zero_stride,
            rows.count,
            pitch,
            ceil_div(along.end(), form_.block) - first,
            form_.block};
  }

  void pack_b(const Frame& frame, int64_t /*batch*/, Range lines, Range column_range,
              const Microkernel& form, int64_t first, int64_t packed_rows,
              float* packed) const override {
    // B goes through the L1 cache in pieces, with room for the blocks at both ends of each row.
    constexpr int64_t kRows = 64, kLength = 128;
    alignas(kAlignment) float values[kRows * (kLength + 2 * kLargestNibbleBlock)];
    const Range rows = form_.is_backward ? lines : column_range,
                along = form_.is_backward ? column_range : lines;
    for (int64_t i = 0; i * kRows < rows.count; ++i) {
      for (int64_t j = 0; j * kLength < along.count; ++j) {
        const Range some = rows.piece(i, kRows), part = along.piece(j, kLength);
        const Nibbles codes = nibbles(frame, some, part);
        const int64_t pitch = codes.blocks * codes.block;
        form.simd().unpack_nibbles(codes, values, pitch);
        Matrix piece =
            Matrix::of_floats(values + part.first % codes.block, some.count, part.count, pitch);
        if (inputs_[0].dtype != DType::Float32) piece.rounding = inputs_[0].dtype;
        const int64_t down = form_.is_backward ? i * kRows : j * kLength,
                      across = form_.is_backward ? j * kLength : i * kRows;
        form.pack_b(form_.is_backward ? piece : piece.transposed(), first + down, packed_rows,
                    packed + form.b_size(packed_rows, across));
      }
    }
  }

 private:
  const std::vector<ir::View>& inputs_;
  ir::Quantization form_;
};

class NibbleDots : public Kernel {
 public:
  explicit NibbleDots(const KernelSpec& spec)
      : simd_(spec.simd),
        operands_(spec),
        epilogue_(spec, *this, 1),
        workers_(workers_for(static_cast<double>(operands_.m * operands_.n * operands_.k) / 8,
                             spec.workers)),
        width_(even_length(operands_.n, std::min(ceil_div(operands_.n, workers_), kWidest),
                           kMostLanes)),
        a_(shared_bytes, operands_.m * operands_.k),
        sums_(worker_bytes, operands_.m * width_ + kMostLanes) {}

  void run(const Frame& frame) override {
    const QuantizedOperands& x = operands_;
    float* const a = a_.in(frame.shared_scratch);
    const Matrix given = x.a_panel(frame, 0, {0, x.m}, {0, x.k}, nullptr).matrix;
    for (int64_t row = 0; row < x.m; ++row) {
      const Matrix own = given.part({row, 1}, {0, x.k});
      simd_.load_block(own.dtype, own.data, {2, x.k / 2, 1, 2}, a + row * x.k, x.k / 2);
    }
    epilogue_.begin(frame);
    parallel_for(ceil_div(x.n, width_), workers_, [&](int64_t task, int worker) {
      const Range columns = Range{0, x.n}.piece(task, width_);
      float* const sums = sums_.in(frame.scratch_of(worker));
      for (int64_t row = 0; row < x.m; ++row)
        simd_.dot_nibbles(x.nibbles(frame, columns, {0, x.k}), a + row * x.k, sums + row * width_);
      emit_block(epilogue_, frame, worker, {x, 0, {0, x.m}, columns, {sums, width_}}, in_part(0));
    });
    epilogue_.finish(frame);
  }

 private:
  static constexpr int64_t kWidest = 1024;

  const Simd& simd_;
  QuantizedOperands operands_;
  ExpressionRunner epilogue_;
  int workers_;
  int64_t width_;  // A task's columns.
  Scratch<float> a_, sums_;
};

}  // namespace

Gemms quantized_gemms(const KernelSpec& spec) {
  Gemms gemms;
  gemms.push_back(std::make_unique<QuantizedOperands>(spec));
  return gemms;
}

std::unique_ptr<Kernel> nibble_dots_kernel(const KernelSpec& spec) {
  return std::make_unique<NibbleDots>(spec);
}

}  // namespace onnxgrad::cpu
