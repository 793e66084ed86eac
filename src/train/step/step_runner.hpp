// Running a trainer's programs in this process, and compiling them when the cache has none that
// fits.
#pragma once

#include <set>

#include "onnxgrad/trainer.hpp"
#include "runtime/program_cache.hpp"

namespace onnxgrad {

/// How the error messages begin when an update, or a loss, is not finite.
constexpr std::string_view kUpdatesNotFinite = "the update was not finite";
constexpr std::string_view kLossNotFinite = "the loss is not finite";

class StepRunner {
 public:
  explicit StepRunner(Trainer::State& state);

  /// Runs what `state.inputs` holds, and leaves the outputs in `results`. If the loss is not
  /// finite, the error names the first node at fault.
  void run();
  /// Updates the weights from the accumulator, and leaves the outputs in `update_results`. Updates
  /// whose graphs differ need different `kind`s.
  void run_update(const std::string& kind);
  /// Drops the programs that were compiled before the model last changed, or before the accumulator
  /// or the replicas got a new gradient buffer.
  void drop_stale_programs();
  /// Throws OverBound if `run`, or the update after it, would. It runs and moves nothing.
  void check_memory();

  /// Ends a run whose gradients are persistently not finite. It runs `batch` again to name the node
  /// at fault.
  [[noreturn]] void fail_on_gradients(const Tensors& batch, const std::string& how_often);
  /// The launches of the last step, with their times if `programs` measured them.
  std::vector<KernelTime> kernel_times();

  ProgramCache programs;  // Of steps and gradients.
  std::vector<Tensor> results, update_results;

 private:
  MemoryBound memory_bound(const TrainerOptions& options);
  /// What may leave memory, the least used first.
  std::vector<Tensor> movable_tensors() const;
  /// Runs the batch again with a check on each value, or on each gradient.
  void run_watched(bool only_nan, bool watches_gradients);

  Trainer::State& state_;
  std::set<std::string> told_;  // The means of meeting the bound.
  ProgramCache updates_;
  ProgramCache evaluations_;  // With no memory limit.
};

}  // namespace onnxgrad
