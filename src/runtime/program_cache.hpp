// An LRU cache of compiled programs, with one for each set of input shapes and each outcome of the
// guards. When a run fails a guard, the cache finds or compiles the program for the value that the
// guard saw, and runs that instead.
#pragma once

#include <list>

#include "runtime/memory_bound.hpp"

namespace onnxgrad {

class ProgramCache {
 public:
  /// Adds everything to a graph that holds only its inputs.
  using Build = std::function<void(ir::Graph&, const ir::Values& inputs)>;

  explicit ProgramCache(const Device& device, CompileOptions options = {}, MemoryBound bound = {})
      : device_(device), options_(options), bound_(std::move(bound)) {}

  /// Runs the program that `build` describes, and compiles it first if none fits. Builds that could
  /// differ on the same inputs need different `kind`s. Tensors in `outputs` are reused if they fit.
  void run(std::string_view kind, std::span<const Tensor> inputs, std::vector<Tensor>& outputs,
           Arena& arena, const Build& build);

  /// Throws OverBound if `run` would. It keeps no program.
  void check_memory(std::span<const Tensor> inputs, Arena& arena, const Build& build) const;

  /// Drops all programs if `revision` is not what it was at the last call.
  void expect_revision(uint64_t revision) {
    if (std::exchange(revision_, revision) != revision) entries_.clear();
  }
  const MemoryBound& bound() const { return bound_; }
  size_t size() const { return entries_.size(); }
  /// The program that ran last.
  Program& latest() { return *entries_.front().program; }

 private:
  friend class Timing;
  struct Entry {
    std::string kind;
    std::vector<ir::Type> inputs;
    std::unique_ptr<Program> program;
    /// Pageable's revision and the arena's size, when the program was last fitted into the bound.
    std::optional<std::pair<uint64_t, size_t>> fitted_at{};
  };

  bool fits(const Entry& entry, std::string_view kind, std::span<const Tensor> inputs) const;
  Entry compiled(std::string_view kind, std::span<const Tensor> inputs, const Build& build,
                 const CompileOptions& options) const;
  void add(Entry entry);
  /// A GPU's own memory has no such bound.
  bool is_bounded() const { return bound_.movable && &device_.host() == &device_; }
  void fit_latest(Arena& arena);

  const Device& device_;
  CompileOptions options_;
  MemoryBound bound_;
  uint64_t revision_ = 0;
  bool is_timed_ = false;
  std::list<Entry> entries_;  // The most recently used first.
};

/// While this object exists, each run records its launches' times in `Program::launch_seconds`.
class Timing {
 public:
  explicit Timing(ProgramCache& cache, bool wanted = true) : cache_(cache) {
    cache.is_timed_ = wanted;
  }
  ~Timing() { cache_.is_timed_ = false; }
  Timing(const Timing&) = delete;
  Timing& operator=(const Timing&) = delete;

 private:
  ProgramCache& cache_;
};

}  // namespace onnxgrad
