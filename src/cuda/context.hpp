// What the programs of one device share.
#pragma once

#include "cuda/cuda_device.hpp"
#include "cuda/tasks.hpp"

namespace onnxgrad::cuda {

/// It only grows.
struct Room {
  std::shared_ptr<void> memory;
  size_t bytes = 0;

  std::byte* start() const { return static_cast<std::byte*>(memory.get()); }
};

struct Context {
  std::shared_ptr<Gpu> gpu;
  Options options;
  /// An int32: the number, from 1, of the step whose check has failed in this run, or 0.
  std::shared_ptr<void> status;
  Room pinned_status{};
  Room pinned_inputs{}, staged_inputs{}, inputs{}, outputs{}, pinned_outputs{};
  TaskList tasks{};  // Running a plan adds to these.

  /// Null if the library has nothing for it.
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
