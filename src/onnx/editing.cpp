// Following names through a graph, and making new weights.
#include "onnx/editing.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"

namespace onnxgrad::onnx {

Wiring::Wiring(const GraphProto& graph) {
  for (const auto& tensor : graph.initializers) constants_.insert(tensor->name);
  names_ = constants_;
  for (const ValueInfo& input : graph.inputs) names_.insert(input.name);
  for (const ValueInfo& output : graph.outputs) ++readers_[output.name];
  each_node(graph, [&](const NodeProto& node) {
    names_.insert(node.outputs.begin(), node.outputs.end());
  });
  for (const NodeProto& node : graph.nodes) {
    bool is_fixed = node.is("Constant") || !node.inputs.empty();
    for (const std::string_view name : names_read(node)) {
      ++readers_[std::string(name)];
      is_fixed = is_fixed && constants_.contains(name);
    }
    for (const std::string& name : node.outputs) {
      if (name.empty()) continue;
      makers_[name] = &node;
      if (is_fixed) constants_.insert(name);
    }
  }
}

const NodeProto* Wiring::maker(const std::string& name) const {
  const auto found = makers_.find(name);
  return found == makers_.end() ? nullptr : found->second;
}

int Wiring::readers(const std::string& name) const {
  const auto found = readers_.find(name);
  return found == readers_.end() ? 0 : found->second;
}

std::vector<std::string> Wiring::ancestry(const std::string& name) const {
  std::vector<std::string> names{name};
  for (const NodeProto* node = maker(name); node != nullptr && !node->inputs.empty();
       node = maker(names.back()))
    names.push_back(node->inputs[0]);
  return names;
}

std::string Wiring::new_name(const std::string& wanted) {
  std::string name = wanted;
  for (int number = 2; !names_.insert(name).second; ++number)
    name = fmt::format("{}_{}", wanted, number);
  return name;
}

Constants::Constants(const ModelProto& model, const Weights& weights,
                     const ir::Evaluator& evaluator)
    : graph_(evaluator),
      lowering_(model, weights, graph_,
                {Mode::Inference, ir::scalar(graph_, DType::Int64, 0), nullptr}) {}

ir::Value Constants::operator[](const std::string& name) {
  lowering_.lower({}, {}, {name});
  return lowering_.value(name);
}

Tensor random_weight(const ir::Type& type, int64_t fan_in, uint64_t key) {
  check_shape(type.shape);
  const Tensor values(DType::Float32, type.shape);
  const double bound = 1 / std::sqrt(std::max<int64_t>(fan_in, 1));
  for (int64_t i = 0, size = values.size(); i < size; ++i)
    values.data<float>()[i] =
        static_cast<float>(bound * (static_cast<double>(random_bits(key, i) >> 11) * 0x1p-52 - 1));
  return values.astype(type.dtype);
}

int64_t integer_of(const NodeProto& node, std::string_view attribute, int64_t fallback) {
  const Attribute* found = node.find(attribute);
  return found != nullptr && !found->integers.empty() ? found->integers[0] : fallback;
}

}  // namespace onnxgrad::onnx
