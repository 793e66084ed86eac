// A mask is Bernoulli(p), Floor(p + U) or Cast(U < p), where U is uniform in [0, 1) and p does not
// depend on the data. It must be used only to scale other values.
#include "onnx/edit/stochastic_depth.hpp"

#include "onnx/edit/editing.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

class MaskFinder {
 public:
  explicit MaskFinder(const GraphProto& graph) : wiring_(graph) {
    for (const auto& tensor : graph.initializers) fixed_.insert(tensor->name);
    for (const NodeProto& node : graph.nodes) {
      const std::vector<std::string_view> read = names_read(node);
      for (const std::string_view name : read) readers_.emplace(name, &node);
      const bool reads_only_sizes = node.is("Shape") || node.is("Size");
      if (!is_random(node) && (reads_only_sizes || std::ranges::all_of(read, [&](auto name) {
                                 return fixed_.contains(name);
                               })))
        fixed_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  static bool is_random(const NodeProto& node) {
    return node.op_type.starts_with("Random") || node.is("Bernoulli");
  }

  /// The nodes that compute the mask's expectation. Empty unless `node` produces a mask.
  std::vector<NodeProto> expectation(const NodeProto& node) {
    if (node.inputs.size() != 1 || node.outputs.size() != 1) return {};
    const NodeProto* source = wiring_.maker(node.inputs[0]);
    std::vector<NodeProto> nodes;
    const auto add = [&](const char* type, std::vector<std::string> inputs,
                         const NodeAttributes& attributes = {}) {
      nodes.push_back(make_node(type, std::move(inputs),
                                {wiring_.new_name(node.outputs[0] + "_kept")}, attributes));
      nodes.back().opset = node.opset;
      return nodes.back().outputs[0];
    };
    if (node.is("Bernoulli") && fixed_.contains(node.inputs[0])) {
      const int64_t type = integer_of(node, "dtype");
      type == 0 ? add("Identity", node.inputs) : add("Cast", node.inputs, {{"to", type}});
    } else if (const int place = source != nullptr ? place_of_uniform(*source) : -1; place < 0) {
      return {};
    } else if (node.is("Floor") && source->is("Add")) {
      add("Identity", {source->inputs[1 - place]});
    } else if (const bool is_less = source->op_type.starts_with("Less");
               node.is("Cast") && is_float(dtype_numbered(integer_of(node, "to"))) &&
               (is_less || source->op_type.starts_with("Greater"))) {
      const int64_t type = integer_of(node, "to");
      const std::string bound = add("Cast", {source->inputs[1 - place]}, {{"to", type}});
      if (is_less != (place == 0))
        add("Sub",
            {add("Constant", {}, {{"value", Tensor::scalar(dtype_numbered(type), 1)}}), bound});
    }
    if (nodes.empty() || !only_scales(node.outputs[0], 0)) return {};
    nodes.back().outputs = node.outputs;
    return nodes;
  }

 private:
  /// Which of a node's two inputs is uniform in [0, 1) while the other is fixed, or -1.
  int place_of_uniform(const NodeProto& node) const {
    for (int place = 0; node.inputs.size() == 2 && place < 2; ++place) {
      const NodeProto* maker = wiring_.maker(node.inputs[place]);
      while (maker != nullptr && maker->is("Cast") && !maker->inputs.empty())
        maker = wiring_.maker(maker->inputs[0]);
      const auto has = [&](const char* name, float value) {
        return maker->find(name) == nullptr || maker->find(name)->floats == std::vector{value};
      };
      if (maker != nullptr && maker->op_type.starts_with("RandomUniform") && has("low", 0) &&
          has("high", 1) && fixed_.contains(node.inputs[1 - place]))
        return place;
    }
    return -1;
  }

  /// Whether all uses of a value multiply data by it, perhaps after it was rescaled.
  bool only_scales(const std::string& name, int depth) const {
    const auto [first, last] = readers_.equal_range(name);
    return depth < 4 && std::distance(first, last) == wiring_.readers(name) &&
           std::all_of(first, last, [&](const auto& entry) {
             const NodeProto& node = *entry.second;
             const bool meets_data =
                 std::ranges::any_of(node.inputs, [&](const std::string& other) {
                   return other != name && !fixed_.contains(other);
                 });
             if (meets_data) return node.is("Mul");
             return (node.is("Mul") || node.is("Cast") ||
                     (node.is("Div") && node.inputs[0] == name)) &&
                    !node.outputs.empty() && only_scales(node.outputs[0], depth + 1);
           });
  }

  Wiring wiring_;
  Names fixed_;  // The values that depend only on constants and shapes.
  std::multimap<std::string_view, const NodeProto*> readers_;
};

}  // namespace

Replacements expected_masks(const GraphProto& graph) {
  Replacements found;
  if (std::ranges::none_of(graph.nodes, MaskFinder::is_random)) return found;
  MaskFinder finder(graph);
  for (const NodeProto& node : graph.nodes) {
    if (std::vector<NodeProto> nodes = finder.expectation(node); !nodes.empty())
      found[node.outputs[0]] = std::move(nodes);
  }
  return found;
}

void remove_stochastic_depth(GraphProto& graph) {
  const Replacements masks = expected_masks(graph);
  if (masks.empty()) return;
  const std::set<std::string> before = names_in_use(graph);
  std::set<std::string> reshaped;  // The masks and their rescaled forms, whose shapes change.
  for (NodeProto& node : std::exchange(graph.nodes, {})) {
    const auto mask = node.outputs.empty() ? masks.end() : masks.find(node.outputs[0]);
    const bool is_rescaled = (node.is("Div") || node.is("Cast") || node.is("Mul")) &&
                             !node.inputs.empty() && reshaped.contains(node.inputs[0]);
    if (mask != masks.end() || is_rescaled)
      reshaped.insert(node.outputs.begin(), node.outputs.end());
    if (mask == masks.end()) {
      graph.nodes.push_back(std::move(node));
    } else {
      graph.nodes.insert(graph.nodes.end(), mask->second.begin(), mask->second.end());
    }
  }
  drop_unused(graph, before, reshaped);
}

}  // namespace onnxgrad::onnx
