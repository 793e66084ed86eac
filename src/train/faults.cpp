// Naming the node at fault once a loss or an update is not finite. The batch runs again, with a
// check on every value.
#include <set>

#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "passes/simplify.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

void Trainer::State::watch_gradients(onnx::Lowering& lowering, const std::vector<Part>& parts,
                                     const std::function<void(ir::Value)>& watch) {
  std::vector<ir::Seed> seeds;
  for (const Part& part : parts) seeds.insert(seeds.end(), part.seeds.begin(), part.seeds.end());
  ir::Values weights;
  for (const onnx::Weight* weight : trained) weights.push_back(lowering.state_of(*weight));
  ir::Values gradients = ir::differentiate(seeds, weights);
  std::erase_if(gradients, [](ir::Value gradient) { return !gradient; });
  ir::Graph& graph = weights[0].graph();
  // Only what one node of the file hands to the next counts. Within a gradient's formula, an
  // infinity may yet be masked.
  std::set<ir::ValueId> handed;
  for (const ir::Value gradient : gradients) handed.insert(gradient.id());
  const std::vector<bool> live = ir::find_live(graph, gradients);
  for (size_t index = 0; index < live.size(); ++index) {
    const ir::Node& node = graph.nodes()[index];
    for (const ir::ValueId id : node.inputs) {
      const ir::Node& maker = graph.producer(id);
      if (live[index] && maker.phase == ir::Phase::Backward && maker.origin != node.origin)
        handed.insert(id);
    }
  }
  for (const ir::ValueId id : handed) {
    graph.origin = graph.producer(id).origin;
    if (!graph.is_fixed({graph, id})) watch({graph, id});
  }
}

void Trainer::State::run_watched(bool only_nan, bool watches_gradients) {
  const auto watch = [=](ir::Value x) {
    if (!is_float(x.dtype()) || is_compact(x.dtype())) return;
    const double largest = only_nan ? INFINITY : largest_finite(x.dtype());
    ir::check_within(
        x, -largest, largest,
        watches_gradients ? "its gradient is the first to hold {}" : "it is the first to hold {}");
  };
  std::vector<Tensor> unused;
  ProgramCache(model.device)
      .run("", feed_.tensors(), unused, model.arena,
           [&](ir::Graph& graph, const ir::Values& inputs) {
             build(graph, inputs, watch, watches_gradients);
           });
}

void Trainer::State::find_first_fault(const Error& error) {
  for (const bool only_nan : {true, false})
    within(error.what(), [&] { run_watched(only_nan, false); });
}

void Trainer::State::fail_on_gradients(const Tensors& batch, const std::string& how_often) {
  static const Tensors kNone;
  const std::string cause = fmt::format("{} in {}", kUpdatesNotFinite, how_often);
  within(cause, [&] {
    purpose_ = Purpose::Gradients;
    output_gradients_ = &kNone;
    if (!batch.empty() && !objective.factors().empty()) {
      feed(batch);
      run_watched(false, true);
    }
  });
  fail("{}: the gradients or the learning rate are too large", cause);
}

}  // namespace onnxgrad
