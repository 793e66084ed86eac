// A tile program is an expression compiled for a vectorized interpreter: a list of actions, each of
// which processes a whole tile of indices. ExpressionRunner runs it where the JIT does not apply.
#pragma once

#include "cpu/expression/lanes.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// The most elements in a tile. A few values of this length fit the L1 cache together.
constexpr int64_t kTile = 512;

/// For each tile, the runner locates the sources and targets, does the actions in order, and then
/// does the reductions and stores.
struct TileProgram {
  /// Adds the scratch that it needs to `owner`'s.
  TileProgram(const KernelSpec& spec, Kernel& owner);

  /// Indices into the base pointers that a Place refers to. The fixed ones are the worker's scratch
  /// (for values of one group, and of a whole tile), shared scratch (for broadcast scalars), and
  /// the kernel's result. Sources, targets and overflow counts each add one, from FirstFree on.
  enum Base : uint8_t { WorkerGroup, WorkerTile, SharedGroup, Product, FirstFree };

  struct Source {
    /// Index is a view of the iota buffer. Repeating is a broadcast with a short `period`, which is
    /// expanded into shared scratch once for each launch.
    enum Kind : uint8_t { Load, Index, Repeating };
    Kind kind;
    const ir::View* view;
    size_t base;
    int64_t period;
    Scratch<std::byte> copy{}, repeated{};
  };

  /// A stored value. It is computed directly into its tensor where that is safe, and otherwise into
  /// `copy`.
  struct Target {
    const ir::View* view;
    size_t base;
    Scratch<std::byte> copy;
    std::vector<int> still_read;  // Buffers that are read later. If one aliases it, use `copy`.
    bool direct = false;
  };

  /// One of three things: a register program, a function on whole tiles, or rounding by a
  /// conversion to the type `via` and back.
  struct Action {
    std::vector<RegisterInstruction> instructions{};
    TileFunction function = nullptr;
    DType via = DType::Undefined;
    std::array<Place, 3> operands{};
    Place result{};
  };

  struct Reduction {
    const ir::Store* store;
    Place terms;
    size_t term_size;
    Accumulate accumulate;
  };

  std::vector<Source> sources;
  std::vector<Target> targets;
  std::vector<std::pair<size_t, const ir::View*>> overflow_counts;  // Each with its base.
  std::vector<Action> actions;
  std::vector<Reduction> reductions;
  std::vector<std::pair<Place, const ir::View*>> stores;
  size_t bases = FirstFree;
};

}  // namespace onnxgrad::cpu
