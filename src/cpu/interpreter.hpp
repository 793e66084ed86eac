// Runs an expression over tiles that fit in the first-level cache, one operation at a time.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/lanes.hpp"

namespace onnxgrad::cpu {

class Interpreter {
 public:
  /// Reductions are summed in `parts` that are combined in order at the end. A part belongs to one
  /// thread at a time, so the result does not depend on the threads. If part `i` is the indices
  /// from `i * part_length`, parts that reach different results need no copies of them.
  Interpreter(const Setting& setting, Kernel& owner, int64_t parts, int64_t part_length = 0);

  void begin(const Frame& frame);
  /// `product` must be readable up to the next multiple of kMostLanes.
  void run(const Frame& frame, int worker, int64_t part, Range indices,
           const float* product = nullptr) const;
  void finish(const Frame& frame) const;

  /// Where a kernel can put its product itself, if storing it as float32 is all there is to do.
  float* direct_target(const Frame& frame) const;

  /// How many consecutive indices lead to results that no others do.
  static int64_t reduction_span(const ir::View& target);
  static int64_t reduction_results(const ir::View& target);

 private:
  enum class Kind : uint8_t { Product, Load, Index, Repeating, Apply, Narrow, Reduce };

  struct Operation {
    Kind kind;
    DType dtype;
    std::array<int, 3> operands{-1, -1, -1};
    TileFunction function = nullptr;
    const ir::View* view = nullptr;  // What it loads, reduces to, or may be computed straight into.
    int last_use = 0;
    Scratch<std::byte> place{};  // A register, or for Repeating and Reduce in shared scratch.
    int64_t period = 0;          // For Reduce, the distance between the parts' totals.
    ir::Combiner combiner = ir::Combiner::Replace;
    Accumulate accumulate = nullptr;
    bool in_memory = false;  // Whether this run uses `view` in place of a register.
  };

  int emit(const Operation& operation);
  int emit_load(const Setting& setting, const ir::View& view);
  int emit_apply(const ir::Instruction& instruction, const std::vector<int>& values);
  void emit_store(const ir::Store& store, int value);
  void assign_registers(Kernel& owner);
  void assign_shared(Kernel& owner, int64_t part_length);

  Argument load(const Frame& frame, const Operation& operation, Range tile, std::byte* place) const;
  void fetch(const Frame& frame, const ir::View& view, Range indices, std::byte* values) const;
  void narrow(const Operation& operation, Argument source, int64_t count, std::byte* place) const;
  std::byte* totals_of(const Frame& frame, const Operation& operation) const;

  const Simd& simd_;
  const ir::Expression& expression_;
  int64_t parts_;
  std::vector<Operation> operations_;
  std::vector<std::pair<int, const ir::View*>> stores_;
  Scratch<Argument> values_;
};

}  // namespace onnxgrad::cpu
