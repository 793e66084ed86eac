// Detects a model that outputs features and not logits, such as a backbone or an encoder, and
// appends a classifier head to it: mean pooling and a linear layer. Declared in head.hpp.
#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/head.hpp"
#include "onnx/edit/scaling.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr int64_t kFewestFeatures = 16, kImageNetClasses = 1000;

bool is_layer(const NodeProto& node) {
  return node.domain == "ai.onnx.ml" ||
         std::ranges::any_of(std::array{"Conv", "Gemm", "MatMul"}, [&](const char* part) {
           return node.op_type.find(part) != std::string::npos;
         });
}

/// Infers the feature axis of [batch, positions, features], [batch, channels, length], or an NCHW
/// or NHWC image.
int feature_axis(const Wiring& wiring, const std::string& name, const Shape& shape) {
  const int last = static_cast<int>(shape.size()) - 1;
  if (last != 2) return last == 3 && shape[1] == shape[2] && shape[2] != shape[3] ? last : 1;
  // Walk back to the last layer, tracking transposes. A convolution puts the features on axis 1,
  // and other layers and norms put them last.
  bool is_swapped = false;
  const NodeProto* node = wiring.maker(name);
  while (node != nullptr && !is_layer(*node) && !node->op_type.ends_with("LayerNormalization") &&
         !node->is("LSTM") && !node->is("GRU") && !node->is("RNN")) {
    if (const Attribute* order = node->find("perm"); order != nullptr && !order->integers.empty())
      is_swapped = is_swapped != (order->integers.back() + 1 != std::ssize(order->integers));
    const auto source = std::ranges::find_if(
        node->inputs, [&](const std::string& input) { return !wiring.is_constant(input); });
    node = source != node->inputs.end() ? wiring.maker(*source) : nullptr;
  }
  const bool convolves = node != nullptr && node->op_type.starts_with("Conv");
  return convolves != is_swapped ? 1 : last;
}

/// Whether a softmax, fused or decomposed, or a tanh soft cap on logits lies between a value and
/// the layers before it.
bool is_from_logits(const Wiring& wiring, const std::string& name) {
  constexpr std::array kSigns{"Exp", "Log", "LogSoftmax", "ReduceLogSumExp", "Softmax"};
  if (const NodeProto* last = wiring.maker(name);
      last != nullptr && last->is("Mul") && last->inputs.size() == 2) {
    for (const int i : {0, 1}) {
      const NodeProto* cap = wiring.maker(last->inputs[i]);
      if (cap != nullptr && cap->is("Tanh") && wiring.is_constant(last->inputs[1 - i])) return true;
    }
  }
  std::set<const NodeProto*> seen{nullptr};
  for (std::vector<std::string> open{name}; !open.empty();) {
    const NodeProto* node = wiring.is_constant(open.back()) ? nullptr : wiring.maker(open.back());
    open.pop_back();
    // Stop at a ReduceSum: a softmax before it weights positions, as in attention pooling.
    if (!seen.insert(node).second || is_layer(*node) || node->is("ReduceSum") || node->is("Shape"))
      continue;
    if (contains(kSigns, node->op_type)) return true;
    open.insert(open.end(), node->inputs.begin(), node->inputs.end());
  }
  return false;
}

/// The node that computes a value, looking back through pooling, indexing, casts and reshaping.
const NodeProto* computing_node(const Wiring& wiring, const std::string& name) {
  constexpr std::array kPassed{"AveragePool",       "Cast",           "DequantizeLinear",
                               "Dropout",           "Flatten",        "Gather",
                               "GlobalAveragePool", "GlobalMaxPool",  "Identity",
                               "MaxPool",           "QuantizeLinear", "ReduceMean",
                               "Reshape",           "Resize",         "Slice",
                               "Squeeze",           "Transpose",      "Unsqueeze",
                               "Upsample"};
  const NodeProto* node = wiring.maker(name);
  while (node != nullptr && !node->inputs.empty() && contains(kPassed, node->op_type))
    node = wiring.maker(node->inputs[0]);
  return node;
}

/// Whether a value is a layer's result, perhaps with a bias or scaled, or a sum of such.
bool is_from_layer(const Wiring& wiring, const std::string& name, int depth = 0) {
  const NodeProto* node = computing_node(wiring, name);
  if (node == nullptr || depth > 4) return false;
  if (is_layer(*node)) return true;
  const auto is_logits = [&](const std::string& input) {
    return wiring.is_constant(input) || is_from_layer(wiring, input, depth + 1);
  };
  // Dynamic quantization multiplies by a scale that is not constant.
  if (node->is("Mul") && !node->inputs.empty()) {
    const NodeProto* first = computing_node(wiring, node->inputs[0]);
    if (first != nullptr && first->op_type.ends_with("Integer")) return true;
  }
  return (node->is("Add") || node->is("Mul") || node->is("Div")) &&
         std::ranges::all_of(node->inputs, is_logits);
}

}  // namespace

bool ends_in_layer(const GraphProto& graph, const std::string& output) {
  return is_from_layer(Wiring(graph), output);
}

bool ends_in_rectifier(const GraphProto& graph, const std::string& output) {
  const Wiring wiring(graph);
  const NodeProto* last = computing_node(wiring, output);
  return last != nullptr && contains(std::array{"Abs", "Exp", "Relu", "Softplus"}, last->op_type);
}

bool ends_in_sigmoid(const GraphProto& graph, const std::string& output) {
  const NodeProto* last = computing_node(Wiring(graph), output);
  return last != nullptr && last->is("Sigmoid");
}

bool Features::differ_from(int64_t classes) const {
  return width >= kFewestFeatures && 4 * std::abs(width - classes) > classes &&
         width != kImageNetClasses;
}

std::optional<Features> features_of(const ModelProto& model, const Weights& weights,
                                    const ir::Evaluator& evaluator) {
  const auto output = std::ranges::find_if(model.graph.outputs, is_float, &ValueInfo::dtype);
  if (output == model.graph.outputs.end()) return std::nullopt;
  const Wiring wiring(model.graph);
  const NodeProto* last = computing_node(wiring, output->name);
  if (last == nullptr || last->op_type.ends_with("Softmax") || last->is("Sigmoid") ||
      last->is("If") || is_scaling_node(*last) || is_from_layer(wiring, output->name) ||
      is_from_logits(wiring, output->name))
    return std::nullopt;
  const Shape shape = example_shape(model, weights, output->name, evaluator);
  if (shape.size() < 2) return std::nullopt;
  const int64_t width = shape[feature_axis(wiring, output->name, shape)];
  return Features{output->name, width, element_count(std::span(shape).subspan(1)) > width};
}

std::vector<std::string> add_pooled_head(ModelProto& model, Weights& weights, const NewHead& head,
                                         const ir::Evaluator& evaluator) {
  GraphProto& graph = model.graph;
  const auto found = std::ranges::find_if(graph.outputs, is_float, &ValueInfo::dtype);
  const Shape shape = found == graph.outputs.end()
                          ? Shape()
                          : example_shape(model, weights, found->name, evaluator);
  if (shape.size() < 2) fail("it has no output with features for each sample, to put a head on");
  const ValueInfo features = *found;
  Wiring wiring(graph);
  const int axis = feature_axis(wiring, features.name, shape);
  if (head.keeps_positions && shape.size() != 3) fail("its output has no sequence of features");
  const Tensor weight = random_weight({features.dtype, {shape[axis], head.classes}}, shape[axis],
                                      ~head.seed),
               bias = Tensor::zeros(features.dtype, {head.classes});
  const int64_t opset = model.opsets.contains("") ? model.opsets.at("") : kDefaultOpset;
  if (opset < 7) fail("its opset, {}, is too old to add a head to", opset);

  const auto add = [&](const char* type, std::vector<std::string> inputs,
                       const NodeAttributes& attributes = {}) {
    return append_node(model, type, std::move(inputs),
                       wiring.new_name(fmt::format("/head/{}", type)), attributes);
  };
  const auto constant = [&](const Tensor& value) {
    return add("Constant", {}, {{"value", value}});
  };
  const auto mean = [&](const std::string& x, const std::vector<int64_t>& axes) {
    return opset < 18 ? add("ReduceMean", {x}, {{"axes", axes}, {"keepdims", int64_t{0}}})
                      : add("ReduceMean", {x, constant(Tensor::from({std::ssize(axes)}, axes))},
                            {{"keepdims", int64_t{0}}});
  };
  std::vector<int64_t> positions;
  for (int other = 1; other < std::ssize(shape); ++other) {
    if (other != axis) positions.push_back(other);
  }
  std::string x = features.name;
  if (head.keeps_positions) {
    if (axis == 1) x = add("Transpose", {x}, {{"perm", std::vector<int64_t>{0, 2, 1}}});
  } else if (axis == 2 &&
             std::ranges::count(graph.inputs, "attention_mask", &ValueInfo::name) != 0) {
    const std::string mask = add(
        "Reshape", {add("Cast", {"attention_mask"}, {{"to", static_cast<int64_t>(features.dtype)}}),
                    constant(Tensor::from<int64_t>({3}, {0, -1, 1}))});
    const std::string total = mean(add("Mul", {x, mask}), positions), count = mean(mask, positions);
    x = add("Div", {total, add("Add", {count, constant(Tensor::scalar(features.dtype, 1e-7))})});
  } else if (!positions.empty()) {
    x = mean(x, positions);
  }
  std::vector<std::string> names{wiring.new_name("head.weight"), wiring.new_name("head.bias")};
  const std::string logits = wiring.new_name("logits");
  if (head.keeps_positions) {
    append_node(model, "Add", {add("MatMul", {x, names[0]}), names[1]}, logits);
  } else {
    append_node(model, "Gemm", {x, names[0], names[1]}, logits);
  }
  for (const auto& tensor : {make_tensor(names[0], weight), make_tensor(names[1], bias)}) {
    weights.insert(graph.initializers.emplace_back(tensor), Weight::Parameter,
                   *std::ranges::find_if(graph.nodes, [&](const NodeProto& node) {
                     return contains(node.inputs, tensor->name);
                   }));
  }
  std::vector<Dimension> sizes = features.shape.value_or(std::vector<Dimension>());
  sizes.resize(shape.size());
  sizes = head.keeps_positions ? std::vector<Dimension>{sizes[0], sizes[3 - axis], head.classes}
                               : std::vector<Dimension>{sizes[0], head.classes};
  prepend_output(graph, {logits, features.dtype, sizes});
  set_opsets(model, Opsets(model.opsets));
  return names;
}

}  // namespace onnxgrad::onnx
