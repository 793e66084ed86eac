// A register program is a sequence of float32 instructions for an accumulator machine: one running
// value stays in vector registers, and all other operands come from memory. tile_program.cpp builds
// these programs, and simd/register_programs.cpp runs them.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "graph/scalar_ops.hpp"

namespace onnxgrad::cpu {

/// A register program takes a group of up to this many elements through all of its instructions
/// before it starts on the next group.
constexpr int64_t kGroup = 128;

/// An operand, whose element i is data[i & mask]. With a mask of 0, `data` holds just one group: a
/// broadcast value, or a temporary that each group reuses.
struct Argument {
  const void* data;
  size_t mask;
};
/// The mask of an argument that holds all of its elements.
constexpr size_t kEvery = ~size_t{0};

/// Where a value lives: `offset` bytes into bases[base], where `bases` are the current tile's
/// arguments.
struct Place {
  size_t base = 0, offset = 0;

  Argument in(const Argument* bases) const {
    return {static_cast<const std::byte*>(bases[base].data) + offset, bases[base].mask};
  }
};

struct RegisterInstruction {
  /// OverflowCount adds to an int64 the number of elements that are NaN or at least `limit` in
  /// magnitude.
  enum Code : int { Copy, RoundToBFloat16, RoundToFloat16, OverflowCount, FirstOperation };
  /// The opcode for `op` with the running value as operand number `position`.
  static constexpr int code_of(ir::ScalarOp op, int position) {
    return FirstOperation + 3 * static_cast<int>(op) + position;
  }

  int code = Copy;
  float limit = 0;
  std::optional<Place> source;  // If set, it is first loaded as the running value.
  Place first, second;          // The other operands.
  std::optional<Place> target;  // If set, the result is also stored there.
};

/// Runs a program on `count` elements. It may read and write up to the next whole vector.
using RunRegisterProgram = void (*)(std::span<const RegisterInstruction> instructions,
                                    const Argument* bases, int64_t count);

}  // namespace onnxgrad::cpu
