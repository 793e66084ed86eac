// An expression as the work to do on each tile of its indices.
#pragma once

#include "cpu/expression/lanes.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// With a few values of this length, a tile fits in the first-level cache.
constexpr int64_t kTile = 512;

/// For each tile: find the sources and targets, do the actions, and then the reductions and stores.
struct TileProgram {
  /// Adds the scratch that it needs to `owner`'s.
  TileProgram(const KernelSpec& spec, Kernel& owner);

  /// The arguments that places start from. Sources, targets and tallies each add one.
  enum Base : uint8_t { WorkerGroup, WorkerTile, SharedGroup, Product, FirstFree };

  struct Source {
    /// Repeating ones are written out once, in shared scratch.
    enum Kind : uint8_t { Load, Index, Repeating };
    Kind kind;
    const ir::View* view;
    size_t base;
    int64_t period;
    Scratch<std::byte> copy{}, repeated{};
  };

  /// A value that is computed straight into memory, where that is safe, and else into `copy`.
  struct Target {
    const ir::View* view;
    size_t base;
    Scratch<std::byte> copy;
    std::vector<int> still_read;  // Buffers that may share its memory, and are needed after it.
    bool direct = false;
  };

  /// A chain, a function on whole tiles, or a round trip through the type `via`.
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
