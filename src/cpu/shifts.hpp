// Convolution on AMX without a matrix of patches. A padded image is one long matrix with a row for
// each pixel, and each tap sees the same rows, shifted. So a block is packed once for all taps.
#pragma once

#include "cpu/patches.hpp"

namespace onnxgrad::cpu {

/// One phase of a convolution. Its rows are the positions, and idle ones between their lines.
class Shifts {
 public:
  /// How the taps along an axis get their rows.
  enum Way : uint8_t {
    Shifted,  // They share a plane, or one for each remainder of the stride.
    Apart,    // Each has a plane.
    Joined    // Along the last axis, they count as more channels.
  };
  using Ways = std::array<Way, 3>;
  static std::vector<Way> ways_along(const ir::Step& step, const std::array<AxisSweep, 3>& axes,
                                     size_t number);

  Shifts(const Setting& setting, std::shared_ptr<const Operands> operands,
         const std::array<AxisSweep, 3>& axes, const Ways& ways);

  /// Where a tap's rows lie, or those of joined ones.
  struct Tap {
    int64_t plane, shift;
  };

  /// The numbers of the positions from `row` on, to the end of their line. For idle rows, the first
  /// is -1.
  Range positions_from(int64_t row) const;
  /// The rows beyond a block that its taps see.
  int64_t halo() const { return taps.back().shift; }

  /// For its right operand and its result, which have `channels` rows for each of `taps`.
  std::shared_ptr<const Operands> product;
  Multiplier multiplier;
  /// Has a row for each row, and the planes side by side.
  Patches image;
  int64_t channels, planes;
  std::vector<Tap> taps;

 private:
  std::array<AxisSweep, 3> axes_;
};

/// The phases of a convolution step, or none unless that gains over the `direct` products.
std::vector<Shifts> shifts_for(const Setting& setting, const Products& direct);

/// The forward pass, or the data gradient.
std::unique_ptr<Kernel> shifted_kernel(const Setting& setting, std::vector<Shifts> phases);
std::unique_ptr<Kernel> shifted_weight_kernel(const Setting& setting, Shifts shifts);
/// Roughly, for each group. They are infinite if the least block is too large for the cache.
double shifted_cycles(const Shifts& shifts);
double shifted_weight_cycles(const Shifts& shifts);

}  // namespace onnxgrad::cpu
