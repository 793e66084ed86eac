// A trial compiles the program for a batch, and plans its memory, but runs nothing.
#include "train/fit/memory_check.hpp"

#include "train/defaults/batch_size.hpp"

namespace onnxgrad {
namespace {

/// One replica's part of a batch of `size`. Of texts it takes the longest, which differ, since a
/// prefix that they share takes less memory.
Tensors largest_batch(const Trainer::State& state, const data::Loader& loader, int64_t size) {
  size = std::min(ceil_div(size, state.strategy->size()), loader.size());
  if (!loader.samples().bucket_of) return loader.sample(size);
  std::vector<int64_t> rows = loader.rows();
  std::ranges::partial_sort(rows, rows.begin() + size, std::greater<>(),
                            loader.samples().bucket_of);
  return loader.samples().gather(std::span(rows).first(size), std::nullopt);
}

/// The refusal of a batch of `size`, in updates of `accumulate` of them. It is empty if that fits.
std::string refusal_of(Trainer::State& state, Purpose purpose, const data::Loader& loader,
                       int64_t size, int64_t accumulate) {
  static const Tensors kNone;
  const Tensors batch = largest_batch(state, loader, size);
  const std::lock_guard lock(state.model.mutex);
  const auto before =
      std::tuple(state.options.accumulate, state.accumulator, state.optimizer_memory);
  const auto undo = [&] {
    std::tie(state.options.accumulate, state.accumulator, state.optimizer_memory) = before;
  };
  std::string refusal;
  try {
    state.options.accumulate = accumulate;
    state.inputs.begin(purpose, kNone);
    state.inputs.fill(batch);
    state.runner.check_memory();
  } catch (const OverBound& error) {
    refusal = error.what();
  } catch (const Error&) {
    // The step itself will report it, and name the batch.
  } catch (...) {
    undo();
    throw;
  }
  undo();
  return refusal;
}

/// A generous estimate, which spares most runs the trial.
bool surely_fits(Trainer::State& state, const data::Loader& loader) {
  constexpr int64_t kPerActivation = 6, kPerWeight = 20, kForTheRest = 256 << 20;
  const std::optional<int64_t> activations = activations_per_sample(state, loader);
  int64_t bytes = kForTheRest + kPerActivation * activations.value_or(0) *
                                    std::min(loader.batch_size(), loader.size());
  state.model.use([&] {
    for (const onnx::Weight* weight : state.trained) bytes += kPerWeight * weight->storage().size();
  });
  return activations && bytes <= spare_memory(state.options.max_memory);
}

void check_batches(Trainer::State& state, Purpose purpose, const data::Loader& loader) {
  if (!loader.batch_count() || loader.size() == 0 || surely_fits(state, loader)) return;
  const int64_t size = std::min(loader.batch_size(), loader.size()),
                accumulate = state.options.accumulate;
  const std::string refusal = refusal_of(state, purpose, loader, size, accumulate);
  if (refusal.empty()) return;
  std::string advice = "No smaller batch would fit either";
  for (int64_t parts = 2; parts * state.strategy->size() < 2 * size; parts *= 2) {
    const int64_t smaller = ceil_div(size, parts);
    if (!refusal_of(state, purpose, loader, smaller, accumulate * parts).empty()) continue;
    advice = fmt::format("--batch-size {} --accumulate {} would fit", smaller, accumulate * parts);
    break;
  }
  fail("{}, in batches of {}: {}. {}", loader.name(), size, refusal, advice);
}

}  // namespace

void check_memory(Trainer::State& state, const data::Loader& training,
                  const std::optional<data::Loader>& validation) {
  state.model.use([&] { state.hold_weights(); });
  if (state.model.gpu) return;
  check_batches(state, Purpose::Step, training);
  if (validation && validation->samples().bucket_of)
    check_batches(state, Purpose::Evaluate, *validation);
}

}  // namespace onnxgrad
