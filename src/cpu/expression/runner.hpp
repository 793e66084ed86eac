// The expression runner, which evaluates a fused elementwise expression with its stores and
// reductions over a range of indices. It serves elementwise launches, and the epilogues and
// prologues of other kernels. It uses the JIT (jit_driver.hpp) where it can, and otherwise
// interprets a tile program (tile_program.hpp) over tiles that fit the L1 cache.
#pragma once

#include "cpu/expression/jit_driver.hpp"
#include "cpu/expression/offset_table.hpp"
#include "cpu/expression/tile_program.hpp"

namespace onnxgrad::cpu {

/// For each launch, call `begin`, then `run` or `take` from any threads, and then `finish`.
class ExpressionRunner {
 public:
  /// Each reduction is computed as `parts` partial results, which `finish` combines in order. Only
  /// one thread works on a part at a time, so the result does not depend on the threads. Pass
  /// `part_length` if part i is the indices from i * part_length on. Parts that reduce into
  /// disjoint outputs then need no partial results of their own.
  ExpressionRunner(const KernelSpec& spec, Kernel& owner, int64_t parts, int64_t part_length = 0);

  void begin(const Frame& frame);
  /// Evaluates the expression at `indices`. For an epilogue, `product` is the kernel's result
  /// there. It must be contiguous, and readable up to the next multiple of kMostLanes. A prologue
  /// writes its own result to `product` instead.
  void run(const Frame& frame, int worker, int64_t part, Runs indices,
           const float* product = nullptr) const;
  /// Like `run`, for a `product` with a row stride of `pitch`. It may compact the rows in place.
  void take(const Frame& frame, int worker, int64_t part, const Runs& indices, float* product,
            int64_t pitch) const;
  void finish(const Frame& frame) const;

  /// If the epilogue only stores the kernel's result as float32, the address to which the kernel
  /// may write it directly. Otherwise null.
  float* direct_target(const Frame& frame) const;
  /// Adds to `prefetcher` what `run` will read and write at `indices` in the full-size, contiguous
  /// arrays.
  void prefetch(const Runs& indices, Prefetcher& prefetcher) const;

  /// The length of the runs of consecutive indices that reduce into disjoint elements of `target`.
  static int64_t reduction_span(const ir::View& target);

 private:
  /// Where a reduction accumulates.
  struct Totals {
    Scratch<std::byte> copy;
    int64_t spacing;  // Elements between the parts' partial results, or 0 if they share one array.
    bool direct;      // It accumulates in the output tensor itself, and not in `copy`.
  };

  /// An array that is read or written sequentially, and so is worth prefetching.
  struct Walk {
    const std::byte* start;
    int64_t element_size;
    Prefetcher::Use use;
  };

  void list_walks(const Frame& frame);
  Argument find(const Frame& frame, const TileProgram::Source& source, const Runs& tile,
                std::byte* scratch) const;
  void* in_memory(const Frame& frame, const ir::View& view, const Runs& tile) const;
  void fetch(const Frame& frame, const ir::View& view, const Runs& indices,
             std::byte* values) const;
  void act(const TileProgram::Action& action, const Argument* bases, int64_t count) const;
  void write(const Frame& frame, std::byte* scratch, const Runs& tile, const Argument* bases) const;
  void run_tile(const Frame& frame, std::byte* scratch, const Runs& tile) const;
  std::byte* totals_of(const Frame& frame, size_t reduction) const;
  const OffsetTable* table_of(const ir::View& view) const;

  const Simd& simd_;
  const ir::Expression& expression_;
  int64_t parts_;
  TileProgram program_;
  std::unique_ptr<JitLoop> jit_;
  Scratch<Argument> bases_;
  Scratch<void*> own_totals_;
  std::vector<Totals> totals_;
  std::vector<Walk> walks_;  // For the current launch.
  std::vector<OffsetTable> tables_;
};

}  // namespace onnxgrad::cpu
