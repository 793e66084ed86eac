// An expression as one loop of machine code, over rows that all of its views agree on.
#pragma once

#include "cpu/expression/vector_ir.hpp"

namespace onnxgrad::cpu {

class JitLoop {
 public:
  /// Null if this CPU or this expression has none, or it is too small to gain by one.
  static std::unique_ptr<JitLoop> compile(const KernelSpec& spec, Kernel& owner);

  struct Workspace {
    const Frame& frame;
    std::byte* scratch;
    void* const* totals;  // For each reduction.
  };

  void begin(const Frame& frame);
  /// Whether the run that has begun writes this result past the caches.
  bool streams(const ir::View& view) const;
  /// Returns how many indices of each run it has done. Of several runs, that is all or none.
  int64_t run(const Workspace& workspace, const Runs& indices, const float* product) const;

 private:
  explicit JitLoop(const Simd& simd) : simd_(simd) {}
  static std::unique_ptr<JitLoop> compile(const KernelSpec& spec, Kernel& owner, int64_t width,
                                          bool has_tails);
  /// Runs that lie within rows, with their first index and their pitch divided by the width.
  struct Piece : Runs {
    Division start, spacing;
  };
  Division in_rows(int64_t index) const {
    return width_ != 0 ? divide(index, width_) : Division{0, index};
  }
  /// Returns how many of its runs it has done.
  int64_t run_block(const Workspace& workspace, Piece block, const float* product) const;
  int64_t sums_pitch(int64_t lanes) const;
  void draw(const Workspace& workspace, const Piece& block) const;
  void finish_sums(const Workspace& workspace, const Piece& block) const;
  /// The offset of the block's first element and the step to its next run, both in elements. It
  /// shortens the block to the runs that are evenly spaced.
  std::pair<int64_t, int64_t> locate(const Frame& frame, const ir::View& view, Piece& block) const;

  const Simd& simd_;
  VectorIr code_;
  X86Code machine_, streaming_machine_;
  int64_t width_ = 0;  // It divides the last axis of each view that has several. 0 if none has.
  int64_t draws_ = 0;
  bool by_columns_ = false, sums_rows_ = false, counts_overflows_ = false, is_streaming_ = false;
  Scratch<float> scalars_, sums_, drawn_;
  Scratch<Cursor> cursors_;
};

}  // namespace onnxgrad::cpu
