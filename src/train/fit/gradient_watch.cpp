// A nonzero gradient is looked for in the optimizer's state where that shows one, and else by the
// step itself. Once one has been seen, neither check adds any work to a step.
#include "train/fit/gradient_watch.hpp"

#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

bool has_nonzero(const Tensor& dense) {
  const auto scan = [&](const auto* values) {
    return std::any_of(values, values + dense.size(), [](auto x) { return x != 0; });
  };
  if (dense.dtype() == DType::BFloat16) {
    const auto* bits = static_cast<const uint16_t*>(dense.data());
    return std::any_of(bits, bits + dense.size(), [](int x) { return (x & 0x7FFF) != 0; });
  }
  return dense.dtype() == DType::Float64 ? scan(dense.data<double>()) : scan(dense.data<float>());
}

bool keeps_only_gradients(const Optimizer& optimizer) {
  const OptionValues& options = optimizer.options;
  if (optimizer.name == "sgd" && options.number("momentum") == 0)
    return false;  // It keeps nothing.
  return !options.has("weight_decay") || options.number("weight_decay") == 0 ||
         optimizer_kind(optimizer.name).traits.decouples_decay;
}

}  // namespace

GradientWatch::GradientWatch(Trainer::State& state)
    : state_(state),
      state_shows_gradients_(keeps_only_gradients(*state.options.optimizer)),
      has_seen_gradient_(state.steps > 0),
      has_any_replica_seen_one_(has_seen_gradient_),
      first_step_(state.steps),
      first_nonfinite_(state.nonfinite.total()),
      nonfinite_(state.nonfinite.total()) {
  state.inputs.seeks_gradient = !has_seen_gradient_ && !state_shows_gradients_;
  *state.inputs.nonzero_gradients.data<int64_t>() = 0;
}

GradientWatch::~GradientWatch() { state_.inputs.seeks_gradient = false; }

void GradientWatch::look_for_gradient() {
  if (has_seen_gradient_) return;
  if (!state_shows_gradients_) {
    has_seen_gradient_ = state_.inputs.nonzero_gradients.item() != 0;
    state_.inputs.seeks_gradient = !has_seen_gradient_;
    return;
  }
  for (const Tensors& memory : state_.optimizer_memory) {
    for (const auto& entry : memory)
      has_seen_gradient_ = has_seen_gradient_ || has_nonzero(entry.second);
  }
}

void GradientWatch::after_step(const Tensors& batch) {
  look_for_gradient();  // At the end of an epoch, the state of a converged run has decayed to zero.
  // Reading the count synchronises with a GPU, so a run that has begun well relies on the cached
  // count, which is refreshed occasionally.
  const bool is_healthy = state_.steps - first_step_ > NonfiniteUpdates::kMostInARow &&
                          state_.nonfinite.last_total() == first_nonfinite_;
  if (is_healthy) return;
  if (const int64_t count = state_.nonfinite.total(); std::exchange(nonfinite_, count) == count)
    return;
  faulty_batch_.clear();
  for (const auto& [name, array] : batch)
    faulty_batch_[name] = array.defined() ? array.clone() : array;
}

void GradientWatch::after_epoch(bool is_last) {
  const int64_t steps = state_.steps - first_step_,
                faulty = state_.nonfinite.total() - first_nonfinite_;
  if (2 * faulty > steps && (faulty >= 3 || (is_last && faulty == steps)))
    state_.runner.fail_on_gradients(faulty_batch_, fmt::format("{} of {} steps", faulty, steps));
  if (has_any_replica_seen_one_ || steps == 0 || faulty > 0) return;
  look_for_gradient();  // The micro-batches that were left may have made the only update.
  std::vector<double> found{has_seen_gradient_ ? 1.0 : 0.0};
  state_.strategy->sum("looking for gradients", found);
  has_any_replica_seen_one_ = has_seen_gradient_ = found[0] > 0;
  if (!has_seen_gradient_)
    fail(
        "no gradient was ever nonzero, so nothing can be learned: the loss does not change with "
        "the trained weights");
}

}  // namespace onnxgrad
