// Instruction selection for expressions: lowers an ir::Expression to operations on lane types
// (lanes.hpp), with every conversion and rounding explicit. The tile program and the JIT both start
// from this list, so they round in the same places.
#pragma once

#include "cpu/expression/lanes.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct Operation {
  /// Product is the result of the kernel whose epilogue this is. Convert changes the lane type.
  /// Round keeps it, but rounds or wraps the value to what `dtype` can hold.
  enum Kind : uint8_t { Product, Load, Apply, Convert, Round, OverflowCount };
  Kind kind;
  DType dtype;
  ir::ScalarOp op = ir::ScalarOp::Cast;  // With Apply, a Cast only copies.
  std::array<int, 3> operands{-1, -1, -1};
  // What a Load reads, or an OverflowCount adds to. For other kinds, a store's view that the value
  // may be computed directly into.
  const ir::View* view = nullptr;
  float limit = 0;  // For an OverflowCount.

  // The members from here on are filled in by the tile program's compiler.
  // The last operation that reads this one. It is past the end for a value that is stored or
  // reduced, and -1 for a dead one.
  int last_use = -1;
  int program_end = -1;  // The last operation of its register program, or -1 if it is in none.
  bool leaves_registers = false;  // Whether its value must be written to memory.
  Place place{};
};

struct Selection {
  struct Result {
    int value;
    const ir::Store* store;
    Accumulate accumulate;  // Null unless the store reduces.
  };
  std::vector<Operation> operations;  // Some may be dead.
  std::vector<Result> results;
};

/// Narrow floats, such as bf16, are computed as float32. They are rounded only where that can be
/// observed: at a cast, before a test for equality, and if the value is also stored.
Selection select_operations(const KernelSpec& spec);

}  // namespace onnxgrad::cpu
