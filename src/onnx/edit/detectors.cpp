// No architecture is known by name, so any model with such outputs will do.
#include "onnx/edit/detectors.hpp"

#include "onnx/edit/editing.hpp"

namespace onnxgrad::onnx {

std::optional<Detector> detector_of(const GraphProto& graph) {
  const auto has = [&](const char* name) {
    return std::ranges::count(graph.outputs, name, &ValueInfo::name) != 0;
  };
  if (has("logits") && has("pred_boxes"))
    return Detector{Detector::Queries, "pred_boxes", "logits"};
  const auto output = std::ranges::find_if(graph.outputs, is_float, &ValueInfo::dtype);
  if (output == graph.outputs.end() || (output->shape && output->shape->size() != 3))
    return std::nullopt;
  const Wiring wiring(graph);
  const auto computing = [&](const std::string& name) {
    const NodeProto* node = wiring.maker(name);
    while (node != nullptr && !node->inputs.empty() && (node->is("Cast") || node->is("Identity")))
      node = wiring.maker(node->inputs[0]);
    return node != nullptr && !node->inputs.empty() ? node : nullptr;
  };
  const NodeProto* joined = computing(output->name);
  if (joined == nullptr || !joined->is("Concat") || joined->inputs.size() < 2 ||
      (integer_of(*joined, "axis") + 3) % 3 != 1)
    return std::nullopt;
  const NodeProto* scores = computing(joined->inputs.back());
  if (scores == nullptr || !scores->is("Sigmoid")) return std::nullopt;
  return Detector{Detector::Grid, output->name, scores->inputs[0]};
}

}  // namespace onnxgrad::onnx
