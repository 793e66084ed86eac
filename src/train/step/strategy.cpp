// The single-process strategy.
#include "train/step/strategy.hpp"

#include "train/trainer_state.hpp"

namespace onnxgrad {

void Strategy::run(const Tensors& batch) {
  state_.inputs.fill(batch);
  state_.runner.run();
  if (state_.inputs.purpose != Purpose::Step) return;
  if (!state_.is_fitting) state_.place.reset();
  if (state_.options.accumulate == 1) {
    state_.record_update(state_.runner.results[result::kApplied].item() != 0);
  } else if (++state_.accumulator.pending == state_.options.accumulate) {
    apply_pending();
  }
}

int64_t Strategy::samples() const { return state_.inputs.feed.samples(); }

void Strategy::apply_pending() {
  try {
    state_.runner.run_update("");
  } catch (...) {
    forget_pending();  // Or they would spoil every later update.
    throw;
  }
  state_.record_update(state_.runner.update_results[0].item() != 0);
}

void Strategy::forget_pending() { state_.accumulator.clear(); }

void Strategy::accumulate_gradients(const std::vector<GradientPart>& parts,
                                    const ir::Values& weights) {
  for (const GradientPart& part : parts) {
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!part.gradients[i]) continue;
      const onnx::Weight& weight = *state_.trained[i];
      weights[i].graph().set_origin(fmt::format("weight \"{}\"", weight.name));
      state_.accumulator.add(gradient_key(part.name, weight), weight.storage(), part.sum_for(i));
    }
  }
}

std::map<std::string, ir::Value> Strategy::take_sums(ir::Graph& graph) {
  std::map<std::string, ir::Value> taken;
  for (const auto& [key, tensor] : state_.accumulator.sums) {
    // Among replicas, the first micro-batch of the next update overwrites the gradients.
    if (size() == 1 || !is_gradient_key(key)) taken[key] = graph.state(tensor);
  }
  for (const auto& [key, state] : taken) graph.assign(state, ir::full_like(state, 0));
  return taken;
}

void Strategy::count_nonfinite(ir::Value elements) { state_.nonfinite.count_in_graph(elements); }

GatheredState Strategy::gathered_state(bool /*keeps*/) {
  return {state_.optimizer_memory,
          state_.accumulator.pending > 0 ? state_.accumulator.sums : Tensors()};
}

}  // namespace onnxgrad
