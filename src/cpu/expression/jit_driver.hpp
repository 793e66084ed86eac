// The JIT driver: compiles an expression to one x86 loop (vector_ir.hpp), and runs it. The
// generated code walks a 2-D block, with a pointer and a row stride for each array. The driver cuts
// a range of indices into blocks in which every view has that form, and sets up the pointers. What
// it cannot cover is left to the tile program (runner.hpp).
#pragma once

#include "cpu/expression/vector_ir.hpp"

namespace onnxgrad::cpu {

class JitLoop {
 public:
  /// Null if this CPU has no JIT, if the JIT does not support the expression, or if the expression
  /// is too small to gain from it.
  static std::unique_ptr<JitLoop> compile(const KernelSpec& spec, Kernel& owner);

  struct Workspace {
    const Frame& frame;
    std::byte* scratch;
    void* const* totals;  // The accumulators of each reduction.
  };

  /// Call once for each launch. It loads the scalars, and decides on non-temporal stores.
  void begin(const Frame& frame);
  /// Whether this launch writes `view` with non-temporal stores. Valid after `begin`.
  bool streams(const ir::View& view) const;
  /// Returns how many indices of each run it has computed, which leaves the rest to the caller. If
  /// there are several runs, that is all or none.
  int64_t run(const Workspace& workspace, const Runs& indices, const float* product) const;

 private:
  explicit JitLoop(const Simd& simd) : simd_(simd) {}
  static std::unique_ptr<JitLoop> compile(const KernelSpec& spec, Kernel& owner, int64_t width,
                                          bool has_tails);
  /// Runs that each lie within one row of `width_` indices. `start` and `spacing` are `first` and
  /// `pitch` divided by that width, with their remainders.
  struct Piece : Runs {
    Division start, spacing;
  };
  Division in_rows(int64_t index) const {
    return width_ != 0 ? divide(index, width_) : Division{0, index};
  }
  /// Calls the generated loop once. Returns how many of the block's runs that has covered.
  int64_t run_block(const Workspace& workspace, Piece block, const float* product) const;
  int64_t sums_pitch(int64_t lanes) const;
  /// Generates the block's random numbers into scratch, for the loop to load.
  void draw(const Workspace& workspace, const Piece& block) const;
  /// Adds up the lanes of the row sums and overflow counts that the loop has left in scratch.
  void finish_sums(const Workspace& workspace, const Piece& block) const;
  /// The offset in `view` of the block's first element, and the stride between its runs, both in
  /// elements. It shortens the block to the runs that are evenly spaced in that view.
  std::pair<int64_t, int64_t> locate(const Frame& frame, const ir::View& view, Piece& block) const;

  const Simd& simd_;
  VectorIr code_;
  X86Code machine_, streaming_machine_;  // The second uses non-temporal stores.
  // The row length: the gcd of the last axes of all views of rank 2 or more, or 0 if there is none.
  int64_t width_ = 0;
  int64_t draws_ = 0;  // The number of arrays of random numbers.
  bool by_columns_ = false, sums_rows_ = false, counts_overflows_ = false, is_streaming_ = false;
  Scratch<float> scalars_, sums_, drawn_;
  Scratch<Cursor> cursors_;
};

}  // namespace onnxgrad::cpu
