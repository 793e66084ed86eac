// Keeps the whole process within a bound, by means that change no bit of any result: recomputing
// activations, and keeping state in scratch files.
#pragma once

#include "core/spare_memory.hpp"
#include "onnxgrad/error.hpp"
#include "runtime/program.hpp"

namespace onnxgrad {

struct MemoryBound {
  MaxMemory max_memory{};
  /// What may move to scratch files, the least used first. Without it, nothing is planned.
  std::function<std::vector<Tensor>()> movable{};
  /// Whether what is read on demand stays so, even if there is room for it.
  bool keeps_out = false;
  /// Bytes that a run takes besides its program's.
  std::function<size_t()> extra_bytes = [] { return 0; };
  /// Hears of each means that is used.
  std::function<void(const std::string&)> tell{};
};

/// The refusal of a program that cannot fit.
class OverBound : public Error {
 public:
  using Error::Error;
};

/// Shrinks `program`, and moves tensors, so that running it in `arena` meets the bound.
void fit_within(const MemoryBound& bound, Program& program, Arena& arena);
/// Throws as `fit_within` would, but moves nothing.
void check_fit(const MemoryBound& bound, Program& program, Arena& arena);
/// Frees memory, as far as it can, until the host's own work may take `bytes`.
void set_aside(const MemoryBound& bound, int64_t bytes, Arena& arena);

}  // namespace onnxgrad
