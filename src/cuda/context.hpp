// The state that all programs of one CUDA device share: the stream, the buffers for inputs and
// outputs, the pending tasks, and a cache of library routines.
#pragma once

#include "cuda/cuda_device.hpp"
#include "cuda/tasks.hpp"

namespace onnxgrad::cuda {

/// A reusable allocation in device or pinned memory, which only grows.
struct GrowableBuffer {
  std::shared_ptr<void> memory;
  size_t bytes = 0;

  std::byte* start() const { return static_cast<std::byte*>(memory.get()); }
};

/// The blocks of a reduction count themselves as they finish, in one counter for each blockIdx.x.
/// Each launch takes the next set of them, and leaves it at zero.
constexpr int64_t kCountersInSet = 1024, kCounterSets = 64;

struct Context {
  std::shared_ptr<Gpu> gpu;
  Options options;
  /// An int32 on the GPU: 1 + the index of the launch whose check or guard failed in this run, or
  /// 0.
  std::shared_ptr<void> status;
  std::shared_ptr<void> counters;  // int32 [kCounterSets, kCountersInSet]
  int64_t next_counters = 0;
  GrowableBuffer pinned_status{};
  // Data moves through these in order: host to GPU as in Gpu::send, and then back to the host.
  GrowableBuffer pinned_inputs{}, staged_inputs{}, inputs{}, outputs{}, pinned_outputs{};
  TaskList tasks{};  // Running a plan adds to these.

  /// The cached routine for a spec, or null if the library has no algorithm for it.
  template <class Spec>
  std::shared_ptr<Routine> routine(const Spec& spec) {
    constexpr size_t kMostKept = 4096;
    auto& known = std::get<Routines<Spec>>(routines);
    if (known.size() >= kMostKept) known.clear();
    const auto found = known.find(spec);
    return (found != known.end() ? found : known.emplace(spec, gpu->routine(spec)).first)->second;
  }

  template <class Spec>
  using Routines = std::map<Spec, std::shared_ptr<Routine>>;
  std::tuple<Routines<MatmulSpec>, Routines<ConvSpec>, Routines<AttentionSpec>> routines{};
};

std::unique_ptr<Executor> make_executor(Context& context, Program& program);

}  // namespace onnxgrad::cuda
