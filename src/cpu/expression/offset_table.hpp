// Walking a view whose innermost axes are too short to be worth a loop of their own.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// A block of fewer elements costs more to find than to move.
constexpr int64_t kSmallestBlock = 128;

/// Holds the offsets of some hundred elements, from which all others follow.
class OffsetTable {
 public:
  /// Nothing if blocks of rows serve the view as well.
  static std::optional<OffsetTable> of(const ir::View& view);

  const ir::View* view() const { return view_; }

  // Each takes the view's first element, and gapless `lanes` for `indices`.
  void load(const Simd& simd, const void* source, const Runs& indices, void* lanes) const;
  void store(const Simd& simd, const void* lanes, const Runs& indices, void* target) const;
  void add(const float* lanes, const Runs& indices, float* totals) const;

 private:
  explicit OffsetTable(const ir::View& view);
  template <class Visit>
  void each_run(const Runs& indices, const Visit& visit) const;

  const ir::View* view_;
  size_t axis_;        // The table has some positions of this axis, and all of the later ones.
  int64_t inner_ = 1;  // The elements at one such position.
  std::vector<int64_t> offsets_;
};

}  // namespace onnxgrad::cpu
