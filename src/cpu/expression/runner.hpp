// Runs an expression: as machine code where it can, and else over tiles that fit in the first-level
// cache.
#pragma once

#include "cpu/expression/jit_driver.hpp"
#include "cpu/expression/offset_table.hpp"
#include "cpu/expression/tile_program.hpp"

namespace onnxgrad::cpu {

class ExpressionRunner {
 public:
  /// Reductions are summed in `parts` that are combined in order at the end. A part belongs to one
  /// thread at a time, so the result does not depend on the threads. If part `i` is the indices
  /// from `i * part_length`, parts that reach different results need no copies of them.
  ExpressionRunner(const KernelSpec& spec, Kernel& owner, int64_t parts, int64_t part_length = 0);

  void begin(const Frame& frame);
  /// `product` has no gaps, and must be readable up to the next multiple of kMostLanes. A
  /// prologue writes its result there.
  void run(const Frame& frame, int worker, int64_t part, Runs indices,
           const float* product = nullptr) const;
  /// The same for a product whose rows lie `pitch` apart. It may move them.
  void take(const Frame& frame, int worker, int64_t part, const Runs& indices, float* product,
            int64_t pitch) const;
  void finish(const Frame& frame) const;

  /// Where a kernel can put its product itself, if storing it as float32 is all there is to do.
  float* direct_target(const Frame& frame) const;
  /// Adds what it will read and write of the large arrays that it walks index by index.
  void prefetch(const Runs& indices, Prefetcher& prefetcher) const;

  /// How many consecutive indices lead to results that no others do.
  static int64_t reduction_span(const ir::View& target);

 private:
  /// Where a reduction's results gather.
  struct Totals {
    Scratch<std::byte> copy;
    int64_t spacing;  // Between the parts' own totals, or 0 if they share them.
    bool direct;
  };

  /// An array that is read or written in order.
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
  std::vector<Walk> walks_;  // Of the current run.
  std::vector<OffsetTable> tables_;
};

}  // namespace onnxgrad::cpu
