// A classifier for a backbone or an encoder, which gives only features.
#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "onnx/editing.hpp"
#include "onnx/head.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr int64_t kFewestFeatures = 8, kImageNetClasses = 1000;

/// Of [batch, positions, features], [batch, channels, length], or an image in either order.
int feature_axis(const GraphProto& graph, const Shape& shape) {
  const int last = static_cast<int>(shape.size()) - 1;
  const auto has = [&](const char* prefix) {
    return std::ranges::any_of(
        graph.nodes, [&](const NodeProto& node) { return node.op_type.starts_with(prefix); });
  };
  if (last == 2) return has("Conv") && !has("MatMul") && !has("Transpose") ? 1 : last;
  return last == 3 && shape[1] == shape[2] && shape[2] != shape[3] ? last : 1;
}

/// The node that computes a value, before any pooling, picking or reshaping.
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
  const std::string& type = node->op_type;
  if (type.find("MatMul") != std::string::npos || type.find("Conv") != std::string::npos ||
      type.find("Gemm") != std::string::npos || node->domain == "ai.onnx.ml")
    return true;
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

bool is_backbone(const ModelProto& model, const Weights& weights, int64_t classes,
                 const ir::Evaluator& evaluator) {
  const auto output = std::ranges::find_if(model.graph.outputs, is_float, &ValueInfo::dtype);
  if (output == model.graph.outputs.end()) return false;
  const Wiring wiring(model.graph);
  const NodeProto* last = computing_node(wiring, output->name);
  if (last == nullptr || last->op_type.ends_with("Softmax") || last->is("Sigmoid") ||
      last->is("If") || is_from_layer(wiring, output->name))
    return false;
  const Shape shape = example_shape(model, weights, output->name, evaluator);
  if (shape.size() < 2) return false;
  const int64_t width = shape[feature_axis(model.graph, shape)];
  if (element_count(std::span(shape).subspan(1)) > width) return true;
  // SqueezeNet's classifier ends in a ReLU.
  return width >= std::max(kFewestFeatures, 2 * classes) && width != kImageNetClasses;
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
  const int axis = feature_axis(graph, shape);
  const Tensor weight = random_weight({features.dtype, {shape[axis], head.classes}}, shape[axis],
                                      ~head.seed),
               bias = Tensor::zeros(features.dtype, {head.classes});
  const int64_t opset = model.opsets.contains("") ? model.opsets.at("") : kDefaultOpset;
  if (opset < 7) fail("its opset, {}, is too old to add a head to", opset);

  Wiring wiring(graph);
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
  if (axis == 2 && std::ranges::count(graph.inputs, "attention_mask", &ValueInfo::name) != 0) {
    const std::string mask = add(
        "Reshape", {add("Cast", {"attention_mask"}, {{"to", static_cast<int64_t>(features.dtype)}}),
                    constant(Tensor::from<int64_t>({3}, {0, -1, 1}))});
    const std::string total = mean(add("Mul", {x, mask}), positions), count = mean(mask, positions);
    x = add("Div", {total, add("Add", {count, constant(Tensor::scalar(features.dtype, 1e-7))})});
  } else if (!positions.empty()) {
    x = mean(x, positions);
  }
  const std::vector<std::string> names{wiring.new_name("head.weight"),
                                       wiring.new_name("head.bias")};
  const std::string logits =
      append_node(model, "Gemm", {x, names[0], names[1]}, wiring.new_name("logits"));
  for (const auto& tensor : {make_tensor(names[0], weight), make_tensor(names[1], bias)})
    weights.insert(graph.initializers.emplace_back(tensor), Weight::Parameter, graph.nodes.back());
  const Dimension samples =
      features.shape && !features.shape->empty() ? features.shape->front() : Dimension();
  prepend_output(graph, {logits, features.dtype, std::vector<Dimension>{samples, head.classes}});
  set_opsets(model, Opsets(model.opsets));
  return names;
}

}  // namespace onnxgrad::onnx
