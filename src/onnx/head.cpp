// Finding the last layer, and all that knows its number of classes.
#include "onnx/head.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "onnx/editing.hpp"
#include "onnx/making.hpp"

namespace onnxgrad::onnx {
namespace {

/// A constant input of a node, and what takes its place.
struct Change {
  const NodeProto* node;
  size_t input;
  Tensor value;
};

/// The last layer's node, from the first float output back. `path` gets the nodes in between.
const NodeProto& find_head(const GraphProto& graph, const Wiring& wiring,
                           std::vector<const NodeProto*>& path) {
  constexpr std::array kPassed{
      "Add",       "AveragePool",       "Cast",          "Div",      "Dropout",
      "Flatten",   "GlobalAveragePool", "GlobalMaxPool", "Identity", "LogSoftmax",
      "Mul",       "ReduceMean",        "Relu",          "Reshape",  "Resize",
      "Sigmoid",   "Softmax",           "Squeeze",       "Tanh",     "Transpose",
      "Unsqueeze", "Upsample"};
  const auto output = std::ranges::find_if(
      graph.outputs, [](const ValueInfo& info) { return is_float(info.dtype); });
  if (output == graph.outputs.end()) fail("it has no float output, so it has no head to replace");
  for (const NodeProto* node = wiring.maker(output->name); node != nullptr;) {
    const auto is_variable = [&](const std::string& name) {
      return !name.empty() && !wiring.is_constant(name);
    };
    const auto variables = std::ranges::count_if(node->inputs, is_variable);
    if ((node->is("Gemm") || node->is("MatMul") || node->is("Conv") || node->is("ConvTranspose")) &&
        node->inputs.size() > 1 && variables == 1 && is_variable(node->inputs[0]) &&
        integer_of(*node, "group", 1) == 1)
      return *node;
    const bool is_arithmetic = node->is("Add") || node->is("Mul") || node->is("Div");
    if (!node->is_standard() || !contains(kPassed, node->op_type) || variables == 0 ||
        (is_arithmetic && variables != 1)) {
      fail(
          "its head cannot be replaced: \"{}\" comes from {}, and not from a MatMul, Gemm or Conv "
          "with a weight",
          output->name, node->label());
    }
    path.push_back(node);
    node = wiring.maker(*std::ranges::find_if(node->inputs, is_variable));
  }
  fail("its head cannot be replaced: no layer leads to \"{}\"", output->name);
}

/// Changes the size that holds the classes: the last that fits, or for an image the first after the
/// batch.
template <class Size>
bool resize(std::vector<Size>& sizes, int64_t before, int64_t after, bool is_image) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t axis = is_image ? (i + 1) % sizes.size() : sizes.size() - 1 - i;
    if (sizes[axis] != Size(before)) continue;
    sizes[axis] = after;
    return true;
  }
  return false;
}

/// Removes constants that nothing reads any more, from `names` back.
void drop_unread(GraphProto& graph, Weights& weights, std::vector<std::string> names) {
  while (!names.empty()) {
    const std::string name = names.back();
    names.pop_back();
    const Wiring wiring(graph);
    const NodeProto* maker = wiring.maker(name);
    if (name.empty() || wiring.readers(name) > 0 || (maker != nullptr && maker->outputs.size() > 1))
      continue;
    if (maker != nullptr) {
      names.insert(names.end(), maker->inputs.begin(), maker->inputs.end());
      graph.nodes.erase(graph.nodes.begin() + (maker - graph.nodes.data()));
    }
    std::erase_if(graph.initializers, [&](const auto& tensor) { return tensor->name == name; });
    rename_declarations(graph, [&](const std::string& own) { return own == name ? "" : own; });
    weights.erase(name);
  }
}

class Replacement {
 public:
  Replacement(const ModelProto& model, const Weights& weights, int64_t classes, uint64_t seed,
              const ir::Evaluator& evaluator)
      : wiring_(model.graph), constants_(model, weights, evaluator), after_(classes), key_(~seed) {
    const NodeProto& head = find_head(model.graph, wiring_, path_);
    ir::Type type = constants_[head.inputs[1]].type();
    if (type.shape.size() < 2 || !is_float(type.dtype) || is_compact(type.dtype))
      fail("its head cannot be replaced: the weight of {} is {} {}", head.label(), type.dtype,
           type.shape);
    const bool is_first = head.is("Conv") || integer_of(head, "transB") != 0;
    int64_t& size = type.shape[is_first ? 0 : head.is("MatMul") ? type.shape.size() - 1 : 1];
    fan_in_ = element_count(type.shape) / std::max<int64_t>(size, 1);
    before_ = std::exchange(size, after_);
    is_image_ =
        head.op_type.starts_with("Conv") &&
        std::ranges::none_of(path_, [](const NodeProto* node) { return node->is("Transpose"); });
    changes.push_back({&head, 1, random_weight(type, fan_in_, random_bits(key_, 0))});
    if (head.inputs.size() > 2 && !head.inputs[2].empty()) follow(head, 2, true);
    later.insert(head.outputs.begin(), head.outputs.end());
    for (const NodeProto& node : model.graph.nodes) {
      if (std::ranges::none_of(node.inputs,
                               [&](const std::string& name) { return later.contains(name); }))
        continue;
      if (!node.is_standard())
        fail("its head cannot be replaced: {} may depend on the classes", node.label());
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (wiring_.is_constant(node.inputs[i]))
          follow(node, i, node.is("Add") && contains(path_, &node));
      }
      later.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  bool redeclare(ValueInfo& info) const {
    return later.contains(info.name) && is_float(info.dtype) && info.shape &&
           resize(*info.shape, before_, after_, is_image_);
  }

  std::vector<Change> changes;
  std::set<std::string> later;  // The values that the head leads to.

 private:
  void follow(const NodeProto& node, size_t input, bool is_bias) {
    const ir::Value value = constants_[node.inputs[input]];
    Shape shape = value.shape();
    if ((node.is("Reshape") && input == 1) || (node.is("Resize") && input == 3)) {
      shape = value.graph().known(value).to_vector<int64_t>();
      if (resize(shape, before_, after_, is_image_))
        changes.push_back({&node, input, Tensor::from({std::ssize(shape)}, shape)});
    } else if (is_bias && resize(shape, before_, after_, is_image_ && shape.size() > 3)) {
      changes.push_back(
          {&node, input,
           random_weight({value.dtype(), shape}, fan_in_, random_bits(key_, changes.size()))});
    } else if (before_ > 1 && contains(shape, before_) &&
               (node.is("Gather")
                    ? input == 0
                    : is_float(value.dtype()) && !node.is("Resize") && !node.is("Upsample"))) {
      fail("its head cannot be replaced: {} has a constant for each of the {} classes",
           node.label(), before_);
    }
  }

  Wiring wiring_;
  Constants constants_;
  std::vector<const NodeProto*> path_;
  int64_t before_ = 0, after_, fan_in_ = 1;
  uint64_t key_;
  bool is_image_ = false;
};

}  // namespace

std::vector<std::string> replace_head(ModelProto& model, Weights& weights, int64_t classes,
                                      uint64_t seed, const ir::Evaluator& evaluator) {
  if (classes < 1) fail("classes must be at least 1, but is {}", classes);
  GraphProto& graph = model.graph;
  const Replacement plan(model, weights, classes, seed, evaluator);
  redeclare_outputs(graph, [&](ValueInfo& info) { return plan.redeclare(info); });
  rename_declarations(graph, [&](const std::string& name) {
    return plan.later.contains(name) &&
                   std::ranges::count(graph.outputs, name, &ValueInfo::name) == 0
               ? ""
               : name;
  });
  // Nodes are about to move, so each is known by its first output.
  std::vector<std::string> results, old, wanted, added;
  for (const Wiring wiring(graph); const Change& change : plan.changes) {
    results.push_back(change.node->outputs[0]);
    old.push_back(
        std::exchange(graph.nodes[change.node - graph.nodes.data()].inputs[change.input], ""));
    const NodeProto* maker = wiring.maker(old.back());
    wanted.push_back(maker != nullptr && maker->is("Identity")
                         ? old.back()
                         : wiring.ancestry(old.back()).back());
  }
  drop_unread(graph, weights, old);
  Wiring wiring(graph);
  for (size_t i = 0; i < results.size(); ++i) {
    const Change& change = plan.changes[i];
    NodeProto& node = graph.nodes[wiring.maker(results[i]) - graph.nodes.data()];
    const auto& tensor = graph.initializers.emplace_back(
        make_tensor(node.inputs[change.input] = wiring.new_name(wanted[i]), change.value));
    if (!is_float(change.value.dtype())) continue;
    weights.insert(tensor, Weight::Parameter, node);
    added.push_back(tensor->name);
  }
  set_opsets(model, Opsets(model.opsets));
  return added;
}

}  // namespace onnxgrad::onnx
