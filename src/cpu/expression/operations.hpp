// An expression as operations on the types that the CPU computes in.
#pragma once

#include "cpu/expression/lanes.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct Operation {
  enum Kind : uint8_t { Product, Load, Apply, Convert, Round, OverflowCount };
  Kind kind;
  DType dtype;
  ir::ScalarOp op = ir::ScalarOp::Cast;  // A Cast that is applied only copies.
  std::array<int, 3> operands{-1, -1, -1};
  const ir::View* view = nullptr;  // What it loads, counts into, or may be computed straight into.
  float limit = 0;

  // For a tile program.
  int last_use = -1;  // Past all operations for what is stored or reduced, and -1 for what is dead.
  int program_end = -1;  // The last operation of its chain, if it is in one.
  bool leaves_registers = false;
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

/// Narrow floats are computed as float32, and rounded only where that can show: by a cast, for a
/// comparison, and if they are also stored.
Selection select_operations(const KernelSpec& spec);

}  // namespace onnxgrad::cpu
