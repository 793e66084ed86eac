// Once a loss or an update is not finite, the batch runs again with a check on every value, to name
// the node at fault.
#include "train/step/step_runner.hpp"

#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "passes/schedule/printer.hpp"
#include "passes/schedule/work.hpp"
#include "train/fit/epoch_metrics.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

StepRunner::StepRunner(Trainer::State& state)
    : programs(state.model.device, {.memory_limit = state.options.memory_limit},
               memory_bound(state.options)),
      state_(state),
      updates_(state.model.device, {}, programs.bound()),
      evaluations_(state.model.device, {}, programs.bound()) {}

MemoryBound StepRunner::memory_bound(const TrainerOptions& options) {
  const auto tell_once = [this](const std::string& means) {
    const MaxMemory given = state_.options.max_memory;
    if (!state_.is_quiet && told_.insert(means).second)
      tell(state_,
           fmt::format("to stay within {}, {}",
                       given ? as_mebibytes(static_cast<int64_t>(*given)) : "the free memory",
                       means));
  };
  return {options.max_memory, [this] { return movable_tensors(); }, options.shard_weights,
          [this] { return state_.strategy->bytes_in_flight(); }, tell_once};
}

std::vector<Tensor> StepRunner::movable_tensors() const {
  std::vector<Tensor> tensors;
  const auto add_all = [&](const Tensors& group) {
    for (const auto& entry : group) tensors.push_back(entry.second);
  };
  if (state_.place) add_all(state_.place->best);
  std::ranges::for_each(state_.optimizer_memory, add_all);
  add_all(state_.accumulator.sums);
  std::ranges::copy(state_.model.stored_tensors(), std::back_inserter(tensors));
  return tensors;
}

void StepRunner::drop_stale_programs() {
  const uint64_t revision = state_.model.revision() + state_.strategy->revision();
  programs.expect_revision(revision);
  evaluations_.expect_revision(revision);
  updates_.expect_revision(revision + state_.accumulator.sums.size());
}

void StepRunner::check_memory() {
  const bool is_step = state_.inputs.purpose == Purpose::Step;
  (is_step ? programs : evaluations_)
      .check_memory(state_.inputs.feed.tensors(), state_.model.arena,
                    [this](ir::Graph& graph, const ir::Values& inputs) {
                      build_step(state_, graph, inputs);
                    });
  if (!is_step || state_.options.accumulate == 1 || state_.strategy->size() > 1) return;
  updates_.check_memory({&state_.inputs.schedule(), 1}, state_.model.arena,
                        [this](ir::Graph& /*graph*/, const ir::Values& inputs) {
                          build_accumulated_update(state_, inputs[0]);
                        });
}

void StepRunner::run() {
  if (state_.inputs.feed.samples() == 0) fail("the batch has no samples");
  ProgramCache& cache = state_.inputs.purpose == Purpose::Evaluate ? evaluations_ : programs;
  drop_stale_programs();
  try {
    cache.run(
        state_.inputs.feed.kind(), state_.inputs.feed.tensors(), results, state_.model.arena,
        [this](ir::Graph& graph, const ir::Values& inputs) { build_step(state_, graph, inputs); });
  } catch (const Error& error) {
    const auto mentions = [&](std::string_view words) {
      return std::string_view(error.what()).find(words) != std::string_view::npos;
    };
    if (mentions(kLossNotFinite)) {
      // A NaN tells more than an infinity, which a mask may hold on purpose.
      for (const bool only_nan : {true, false})
        within(error.what(), [&] { run_watched(only_nan, false); });
    }
    if (state_.inputs.has_made_labels && mentions("the label"))
      fail("the labels are missing, and the input ids do not serve: {}", error.what());
    throw;
  }
}

void StepRunner::run_update(const std::string& kind) {
  const Tensor& schedule = state_.inputs.schedule();
  drop_stale_programs();
  state_.accumulator.pending = 0;
  updates_.run((state_.scaler.counts_after(state_.steps) ? "counted" : "") + kind, {&schedule, 1},
               update_results, state_.model.arena,
               [this](ir::Graph& /*graph*/, const ir::Values& inputs) {
                 build_accumulated_update(state_, inputs[0]);
               });
}

void StepRunner::run_watched(bool only_nan, bool watches_gradients) {
  const auto watch = [=](ir::Value x) {
    if (!is_float(x.dtype()) || is_compact(x.dtype())) return;
    const double largest = only_nan ? INFINITY : largest_finite(x.dtype());
    ir::check_within(
        x, -largest, largest,
        watches_gradients ? "its gradient is the first to hold {}" : "it is the first to hold {}");
  };
  std::vector<Tensor> unused;
  ProgramCache(state_.model.device, {}, programs.bound())
      .run("", state_.inputs.feed.tensors(), unused, state_.model.arena,
           [&](ir::Graph& graph, const ir::Values& inputs) {
             build_step(state_, graph, inputs, {watch, watches_gradients});
           });
}

void StepRunner::fail_on_gradients(const Tensors& batch, const std::string& how_often) {
  static const Tensors kNone;
  const std::string cause = fmt::format("{} in {}", kUpdatesNotFinite, how_often);
  within(cause, [&] {
    state_.inputs.begin(Purpose::Gradients, kNone);
    if (!batch.empty() && !state_.objective.factors().empty()) {
      state_.inputs.fill(batch);
      run_watched(false, true);
    }
  });
  fail("{}: the gradients or the learning rate are too large", cause);
}

std::vector<KernelTime> StepRunner::kernel_times() {
  if (programs.size() == 0) return {};
  const Program& program = programs.latest();
  std::vector<KernelTime> times;
  for (const ir::Launch& launch : program.schedule().launches) {
    const size_t index = times.size();
    const Kernel* kernel = program.kernel_of(index);
    times.push_back({std::string(kernel != nullptr ? kernel->name : "check"),
                     ir::summary_of(launch), launch.origin ? *launch.origin : "",
                     program.launch_seconds.empty() ? 0 : program.launch_seconds[index],
                     ir::flops_of(launch), ir::bytes_of(launch),
                     static_cast<double>(program.memory_plan().held[index])});
  }
  return times;
}

}  // namespace onnxgrad
