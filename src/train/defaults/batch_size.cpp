// The default batch size is a power of two, limited by the size of the data set and by a budget for
// activations. A sample's activations are estimated by lowering the model on a batch of two.
#include "train/defaults/batch_size.hpp"

#include "core/batch_axis.hpp"
#include "graph/builders.hpp"
#include "passes/simplify.hpp"
#include "train/text_inputs.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kUsualBatch = 64, kBatchesPerEpoch = 32, kActivationBudget = int64_t{2} << 30;

/// Estimates the bytes of activations that a step keeps for each sample, from shapes alone.
/// `samples` is 0 unless a sample may take several rows of the batch, as a pair of texts does.
int64_t bytes_per_sample(const Model::State& model, const Objective& objective,
                         const Tensors& batch, int64_t samples) {
  Feed own;
  own.add_model_inputs(model, model.inputs_for(objective.reads()), batch);
  ir::Graph graph(evaluator_on(model.device.host()));
  ir::Values inputs, results;
  for (const Tensor& tensor : own.tensors()) inputs.push_back(graph.input(tensor));
  onnx::Lowering lowering(model.proto, model.weights, graph,
                          {onnx::Mode::Training, ir::scalar(graph, DType::Int64, 0), nullptr});
  own.lower(lowering, inputs, objective.reads());
  for (const std::string& name : objective.reads()) results.push_back(lowering.value(name));
  const std::vector<bool> live = ir::find_live(graph, results);
  // Views take no memory, and fusion stores few elementwise results.
  std::vector<bool> varies(graph.value_count());
  int64_t bytes = 0;
  for (size_t index = 0; index < live.size(); ++index) {
    const ir::Node& node = graph.nodes()[index];
    if (node.op != ir::Op::Input &&
        std::ranges::none_of(node.inputs, [&](ir::ValueId id) { return varies[id]; }))
      continue;
    std::fill_n(varies.begin() + node.first_result, node.types.size(), true);
    if (live[index] && !node.types.empty() && !ir::is_view(node.op) &&
        node.op != ir::Op::Elementwise)
      bytes += element_count(node.types[0].shape) * static_cast<int64_t>(sizeof(float));
  }
  return bytes / std::max<int64_t>(samples > 0 ? samples : own.samples(), 1);
}

}  // namespace

std::optional<int64_t> activations_per_sample(Trainer::State& state, const data::Loader& loader) {
  Tensors probe = loader.largest_sample(2);
  const std::lock_guard lock(state.model.mutex);
  try {
    if (!state.objective.keys().empty())
      probe = with_decoder_inputs(state.model, probe, state.objective.keys()[0]).value_or(probe);
    return bytes_per_sample(state.model, state.objective, probe,
                            loader.samples().kind == data::Samples::OfText ? 2 : 0);
  } catch (const Error&) {
    return std::nullopt;
  }
}

int64_t choose_batch_size(Trainer::State& state, const data::Loader& loader, bool suits_amount) {
  if (!loader.batch_count()) return kUsualBatch;
  const std::optional<int64_t> bytes = activations_per_sample(state, loader);
  const bool is_text = loader.samples().kind == data::Samples::OfText;
  return state.model.use([&] {
    const bool has_statistics =
        std::ranges::count(state.model.weights.all(), onnx::Weight::Statistic,
                           &onnx::Weight::kind) != 0;
    // The contrastive loss needs partners within a batch, and a batch norm needs statistics.
    const bool is_by_sample = state.objective.judged() != nullptr || state.objective.keys().empty();
    const int64_t wanted =
        suits_amount && (is_by_sample || is_text)
            ? std::clamp<int64_t>(power_of_two_below(loader.size() / kBatchesPerEpoch),
                                  has_statistics || !is_by_sample ? 16 : 8, kUsualBatch)
            : kUsualBatch;
    // The file may take only the size that it declares. Any other fault shows at the first batch.
    if (!bytes) return fixed_batch_size(state.model.inputs).value_or(wanted);
    return std::min(wanted, power_of_two_below(kActivationBudget / std::max<int64_t>(*bytes, 1)));
  });
}

}  // namespace onnxgrad
