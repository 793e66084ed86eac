// Convolution on AMX without a matrix of patches. A padded image is one long matrix with a row for
// each pixel, and each tap sees the same rows, shifted. So a block is packed once for all taps.
#pragma once

#include "cpu/conv/im2col.hpp"

namespace onnxgrad::cpu {

/// One phase of a convolution. Its rows are the positions, and idle ones between their lines.
class ImplicitGemm {
 public:
  /// How the taps along an axis get their rows.
  enum Way : uint8_t {
    Shifted,  // They share a plane, or one for each remainder of the stride.
    Apart,    // Each has a plane.
    Joined    // Along the last axis, they count as more channels.
  };
  using Ways = std::array<Way, 3>;
  static std::vector<Way> ways_along(const ir::Launch& launch,
                                     const std::array<AxisGeometry, 3>& axes, size_t number);

  ImplicitGemm(const KernelSpec& spec, std::shared_ptr<const GemmOperands> operands,
               const std::array<AxisGeometry, 3>& axes, const Ways& ways);

  /// Where a tap's rows lie, or those of joined ones.
  struct TapRows {
    int64_t plane, shift;
  };

  /// The numbers of the positions from `row` on, to the end of their line. For idle rows, the first
  /// is -1.
  Range positions_from(int64_t row) const;
  /// The rows beyond a block that its taps see.
  int64_t halo() const { return taps.back().shift; }

  /// For its right operand and its result, which have `channels` rows for each of `taps`.
  std::shared_ptr<const GemmOperands> product;
  Microkernel microkernel;
  /// Has a row for each row, and the planes side by side.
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
/// Roughly, for each group. They are infinite if the least block is too large for the cache.
double implicit_gemm_cycles(const ImplicitGemm& implicit);
double implicit_gemm_weight_cycles(const ImplicitGemm& implicit);

}  // namespace onnxgrad::cpu
