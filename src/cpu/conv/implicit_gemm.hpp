// Implicit GEMM convolution on AMX, which builds no im2col matrix. The padded image is seen as one
// tall matrix X[pixels, channels], of which every tap reads the same rows at a constant shift:
//   Y[r, :] = sum over taps t of X[r + shift(t), :] * W[t]
// So a block of the image is packed once for all taps. Taps that cannot share rows, as with a
// stride, read separate copies of the matrix, called planes. Rows r that fall in the padding
// between image lines are "idle": they are computed, and then discarded.
#pragma once

#include "cpu/conv/im2col.hpp"

namespace onnxgrad::cpu {

/// The layout of one phase of a convolution. Its rows are the result's positions, with idle rows
/// between their lines.
class ImplicitGemm {
 public:
  /// How the taps along an axis get their rows.
  enum Way : uint8_t {
    Shifted,  // They share one plane, or one for each remainder modulo the stride.
    Apart,    // Each tap has a plane of its own, as in im2col.
    Joined    // Adjacent taps count as more channels. Only along the last axis.
  };
  using Ways = std::array<Way, 3>;
  /// The ways that are possible along axis `number`.
  static std::vector<Way> ways_along(const ir::Launch& launch,
                                     const std::array<AxisGeometry, 3>& axes, size_t number);

  ImplicitGemm(const KernelSpec& spec, std::shared_ptr<const GemmOperands> operands,
               const std::array<AxisGeometry, 3>& axes, const Ways& ways);

  /// The plane that a tap reads, and its shift in rows. Joined taps count as one.
  struct TapRows {
    int64_t plane, shift;
  };

  /// The result's positions for the rows from `row` to the end of its line. If `row` is idle,
  /// `first` is -1, and `count` is the idle rows up to the end of the line.
  Range positions_from(int64_t row) const;
  /// How many rows past the end of a block its shifted taps read.
  int64_t halo() const { return taps.back().shift; }

  /// The equivalent im2col GEMM, which is used only to address B and C. The weights have `channels`
  /// rows for each of `taps`.
  std::shared_ptr<const GemmOperands> product;
  Microkernel microkernel;
  /// Produces X[rows, planes * channels], with the planes side by side.
  Im2col image;
  int64_t channels, planes;
  std::vector<TapRows> taps;

 private:
  std::array<AxisGeometry, 3> axes_;
};

/// Each phase of a convolution in its cheapest layout, and their estimated cycles for one group.
/// Those are infinite if a phase has no layout that fits the cache.
struct ImplicitGemms {
  std::vector<ImplicitGemm> phases;
  double cycles = 0;
};
ImplicitGemms implicit_gemms(const KernelSpec& spec);
/// The forward pass, or the data gradient.
std::unique_ptr<Kernel> implicit_gemm_kernel(const KernelSpec& spec,
                                             std::vector<ImplicitGemm> phases);
std::unique_ptr<Kernel> implicit_gemm_weight_kernel(const KernelSpec& spec, ImplicitGemm implicit);
/// Estimated cycles for one group, or infinity if even the smallest block is too large for the
/// cache.
double implicit_gemm_cycles(const ImplicitGemm& implicit);
double implicit_gemm_weight_cycles(const ImplicitGemm& implicit);

}  // namespace onnxgrad::cpu
