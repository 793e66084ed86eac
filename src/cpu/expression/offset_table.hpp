// Gather and scatter through a table of offsets, for a view whose innermost axes are too short to
// be worth a loop of their own, as in a pixel shuffle.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// For a 2-D block of fewer elements, computing its address costs more than copying it.
constexpr int64_t kSmallestBlock = 128;

/// Holds the offsets of a view's first few hundred elements. The pattern repeats, so any other
/// offset is one of these plus a base.
class OffsetTable {
 public:
  /// Empty if copying 2-D blocks serves the view as well.
  static std::optional<OffsetTable> of(const ir::View& view);

  const ir::View* view() const { return view_; }

  // `source`, `target` and `totals` point to the view's first element. `lanes` holds the elements
  // at `indices`, contiguous and in their lane type.
  void load(const Simd& simd, const void* source, const Runs& indices, void* lanes) const;
  void store(const Simd& simd, const void* lanes, const Runs& indices, void* target) const;
  void add(const float* lanes, const Runs& indices, float* totals) const;

 private:
  explicit OffsetTable(const ir::View& view);
  template <class Visit>
  void each_run(const Runs& indices, const Visit& visit) const;

  const ir::View* view_;
  // The table covers the first few positions along this axis, and all of the later axes.
  size_t axis_;
  int64_t inner_ = 1;  // The number of elements in those later axes.
  std::vector<int64_t> offsets_;
};

}  // namespace onnxgrad::cpu
