// A Program is a compiled graph: its schedule, a kernel for each launch, a static memory plan, and
// the executor that runs them on a device.
#pragma once

#include "core/platform/pages.hpp"
#include "graph/graph.hpp"
#include "runtime/kernel_set.hpp"
#include "runtime/memory_plan.hpp"

namespace onnxgrad {

/// The block of device memory for temporaries, shared by programs that run one at a time. It only
/// grows, and growing discards its contents.
class Arena {
 public:
  explicit Arena(const Device& device) : device_(device) {}
  std::byte* reserve(size_t bytes);
  /// Frees it, until the next run.
  void release() {
    memory_.reset();
    bytes_ = 0;
  }
  Bytes memory() const { return {static_cast<char*>(memory_.get()), bytes_}; }

 private:
  const Device& device_;
  std::shared_ptr<void> memory_;
  size_t bytes_ = 0;
};

/// Results do not depend on these.
struct CompileOptions {
  bool fuse = true;
  bool in_place = true;
  std::optional<size_t> memory_limit{};  // For the arena.
};

class Program {
 public:
  Program(std::unique_ptr<ir::Graph> graph, const Device& device,
          const CompileOptions& options = {});
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  /// Inputs and outputs are contiguous, and of the graph's types. Returns a Miss if a guard fails.
  /// After a miss or an error, no state has changed.
  std::optional<Miss> run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                          Arena& arena);
  /// Makes `outputs` fit this program, and keeps the tensors that already do.
  void prepare_outputs(std::vector<Tensor>& outputs) const;

  /// Rematerializes under ever smaller budgets, `stride` steps apart, until the arena fits within
  /// `limit` bytes. If that takes over `most_work` times the work, it keeps the smallest that it
  /// has found, and returns false. After an exception, the program is unusable.
  bool shrink(size_t limit, double most_work, int stride);

  /// For executors. `addresses` has one for each of the schedule's buffers.
  void run_kernel(size_t launch, std::span<void* const> addresses, std::byte* arena);
  /// Null for an effect.
  Kernel* kernel_of(size_t launch) const { return calls_[launch].kernel; }

  const ir::Schedule& schedule() const { return schedule_; }
  const MemoryPlan& memory_plan() const { return plan_; }
  /// What each guard expects.
  const std::vector<Tensor>& guards() const { return guards_; }
  /// The schedule, with each launch's kernel and why that was chosen.
  std::string to_string() const;
  size_t kernel_count() const { return kernels_.size(); }
  /// The size of the activations that the forward pass keeps for the backward pass.
  size_t activation_bytes() const;
  int workers() const { return workers_; }
  size_t arena_bytes() const { return plan_.bytes + workers_ * worker_bytes_; }

  /// While this is not empty, a run adds each launch's seconds to it.
  std::vector<double> launch_seconds;

 private:
  /// Chooses the kernels and plans the memory for `schedule_`.
  void prepare(size_t slack = 0);

  const Device& device_;
  bool in_place_;
  std::optional<ir::Schedule> plain_;  // Once it is shrunk: the schedule that recomputes nothing.
  size_t budget_ = 0;                  // What `schedule_` was rematerialized under.
  ir::Schedule schedule_;
  KernelSet kernels_;
  std::vector<Call> calls_;  // For each launch. Checks and guards have no kernel.
  std::vector<Tensor> guards_;
  MemoryPlan plan_;
  std::vector<void*> arguments_;
  int workers_;
  size_t worker_bytes_ = 0;
  std::unique_ptr<Executor> executor_;
};

/// Computes single nodes, by compiling and running them.
ir::Evaluator evaluator_on(const Device& device);

/// Raises the error of a Check that has seen `value`.
[[noreturn]] void fail_check(const ir::Launch& launch, double value);

/// Whether the memory at `found` equals the contiguous tensor `expected`, bit for bit.
bool holds(const Tensor& expected, const void* found);
/// Whether two contiguous tensors have the same type, shape and bits.
bool identical(const Tensor& a, const Tensor& b);

}  // namespace onnxgrad
