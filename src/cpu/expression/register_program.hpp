// A chain is a run of float operations on one running value, which stays in vector registers.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "graph/scalar_ops.hpp"

namespace onnxgrad::cpu {

/// A chain takes up to this many elements through all of its links before it starts on the next.
constexpr int64_t kGroup = 128;

/// Element `i` is `data[i & mask]`. With a mask of 0, `data` holds one group.
struct Argument {
  const void* data;
  size_t mask;
};
/// The mask of an argument that holds all of its elements.
constexpr size_t kEvery = ~size_t{0};

/// Where a value lies: some bytes after one of the arguments that a tile is run with.
struct Place {
  size_t base = 0, offset = 0;

  Argument in(const Argument* bases) const {
    return {static_cast<const std::byte*>(bases[base].data) + offset, bases[base].mask};
  }
};

struct RegisterInstruction {
  /// Tally counts, into an int64, the elements that are not smaller in size than `limit`.
  enum Code : int { Copy, RoundToBFloat16, RoundToFloat16, OverflowCount, FirstOperation };
  /// For `op`, with the running value as operand `position`.
  static constexpr int code_of(ir::ScalarOp op, int position) {
    return FirstOperation + 3 * static_cast<int>(op) + position;
  }

  int code = Copy;
  float limit = 0;
  std::optional<Place> source;  // Replaces the running value first.
  Place first, second;          // The other operands.
  std::optional<Place> target;  // Gets the result.
};

/// May touch elements up to the next whole vector.
using RunRegisterProgram = void (*)(std::span<const RegisterInstruction> instructions,
                                    const Argument* bases, int64_t count);

}  // namespace onnxgrad::cpu
