// Replaces the last layer. The edit is made and checked on a copy of the model, which replaces the
// original only on success.
#include "onnx/edit/head.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/layers.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

/// Changes the class dimension from `before` to `after`. It is the last axis of that size, or for
/// an NCHW image the first after the batch axis. Returns false if there is none.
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

/// Performs the replacement in its constructor. `before_` and `after_` are the old and new numbers
/// of classes.
class Replacement {
 public:
  Replacement(const ModelProto& original, const Weights& weights, const NewHead& head,
              const ir::Evaluator& evaluator)
      : model(original),
        weights_(weights),
        evaluator_(evaluator),
        kept_(head.kept),
        after_(head.classes),
        key_(~head.seed) {
    const std::vector<Layer> layers = find_layers(original, weights, evaluator);
    replace_weights(find_head(layers));
    dropped = drop_unused(model.graph, names_in_use(original.graph), later_);
    Wiring wiring(model.graph);
    for (Change& change : changes) {
      change.tensor->name = wiring.new_name(change.tensor->name);
      maker(change.result)->inputs[change.input] = change.tensor->name;
      model.graph.initializers.push_back(change.tensor);
    }
    redeclare(original);
    set_opsets(model, original.opsets);
  }

  /// A new constant input of the node that makes `result`.
  struct Change {
    std::string result;
    size_t input;
    std::shared_ptr<TensorProto> tensor;
  };
  NodeProto* maker(const std::string& name) {
    const auto found = std::ranges::find_if(
        model.graph.nodes, [&](const NodeProto& node) { return contains(node.outputs, name); });
    return found != model.graph.nodes.end() ? &*found : nullptr;
  }

  ModelProto model;
  std::vector<Change> changes;
  std::vector<std::string> dropped;

 private:
  void rewrite(NodeProto& node, std::string_view type, std::vector<std::string> inputs,
               const NodeAttributes& attributes = {}) {
    node = make_node(type, std::move(inputs), {node.outputs[0]}, attributes);
    node.opset = model.opsets.contains("") ? model.opsets.at("") : kDefaultOpset;
  }

  /// Walks back from the first float output to the last layer. A quantized head becomes a float
  /// one, and the quantization nodes after it are removed.
  NodeProto& find_head(const std::vector<Layer>& layers) {
    constexpr std::array kPassed{"Add",           "AveragePool", "Cast",
                                 "Div",           "Dropout",     "Flatten",
                                 "Gather",        "GatherND",    "GlobalAveragePool",
                                 "GlobalMaxPool", "Identity",    "LogSoftmax",
                                 "Mul",           "ReduceMean",  "Relu",
                                 "Reshape",       "Resize",      "Sigmoid",
                                 "Slice",         "Softmax",     "Squeeze",
                                 "Tanh",          "Transpose",   "Unsqueeze",
                                 "Upsample"};
    const Wiring wiring(model.graph);
    const auto output = std::ranges::find_if(model.graph.outputs, is_float, &ValueInfo::dtype);
    if (output == model.graph.outputs.end()) fail("it has no float output");
    const auto is_variable = [&](const std::string& name) {
      return !name.empty() && !wiring.is_constant(name);
    };
    for (NodeProto* node = maker(output->name); node != nullptr && !node->inputs.empty();) {
      if (const auto layer = std::ranges::find(layers, node->outputs[0], &Layer::result);
          layer != layers.end()) {
        weight_ = layer->weight;
        weight_name_ = layer->names[0];
        if (node->is("MatMul") || node->is("Gemm") || node->is("Conv")) return *node;
        rewrite(*node, layer->convolves() ? "Conv" : "MatMul", {layer->input, ""});
        if (layer->convolves()) node->attributes = layer->node.attributes;
        return *node;
      }
      if (node->op_type == "QuantizeLinear" || node->op_type == "DequantizeLinear")
        rewrite(*node, "Identity", {node->inputs[0]});
      const auto variables = std::ranges::count_if(node->inputs, is_variable);
      const bool is_arithmetic = node->is("Add") || node->is("Mul") || node->is("Div");
      if (!node->is_standard() || !contains(kPassed, node->op_type) || variables == 0 ||
          (is_arithmetic && variables != 1))
        fail("\"{}\" comes from {}, and not from a MatMul, Gemm or Conv with a weight",
             output->name, node->label());
      path_.push_back(node);
      node = maker(*std::ranges::find_if(node->inputs, is_variable));
    }
    fail("no layer leads to \"{}\"", output->name);
  }

  void replace_weights(NodeProto& head) {
    if (integer_of(head, "group", 1) != 1) fail("{} is a grouped convolution", head.label());
    Shape& shape = weight_.shape;
    int64_t& size = shape[head.is("Conv") ? 0 : 1];
    fan_in_ = element_count(shape) / std::max<int64_t>(size, 1);
    before_ = std::exchange(size, after_);
    if (integer_of(head, "transB") != 0) std::swap(shape[0], shape[1]);
    is_image_ = head.is("Conv") && std::ranges::none_of(path_, [](const NodeProto* node) {
                  return node->is("Transpose");
                });
    const Wiring wiring(model.graph);
    const ModelProto unchanged = model;
    Constants constants(unchanged, weights_, evaluator_);
    const Tensor weight = random_weight(weight_, fan_in_, key_);
    if (!head.inputs[1].empty())
      keep_rows(constants[head.inputs[1]], weight,
                head.is("Conv") || integer_of(head, "transB") != 0 ? 0 : 1);
    change(head, 1, weight_name_, weight);
    later_ = {head.outputs[0]};
    for (NodeProto& node : model.graph.nodes) {
      if (&node != &head && std::ranges::none_of(node.inputs, [&](const std::string& name) {
            return later_.contains(name);
          }))
        continue;
      if (!node.is_standard()) fail("{} may depend on the classes", node.label());
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (wiring.is_constant(node.inputs[i]))
          follow(node, i, constants[node.inputs[i]],
                 &node == &head || (node.is("Add") && contains(path_, &node)));
      }
      later_.insert(node.outputs.begin(), node.outputs.end());
    }
    // A binary classifier's Sigmoid becomes a Softmax over the new classes.
    if (before_ == 1 && after_ > 1 && !path_.empty() && path_[0]->is("Sigmoid"))
      rewrite(*path_[0], "Softmax", path_[0]->inputs,
              {{"axis", int64_t{is_image_ || path_[0]->opset < 11 ? 1 : -1}}});
  }

  /// Copies the old head's weights for the kept classes into `fresh`. `axis` is the class axis.
  void keep_rows(ir::Value old, const Tensor& fresh, int axis) const {
    if (kept_.empty() || old.size(axis) != before_ || before_ < 2) return;
    const Tensor learned = old.graph().known(old);
    Shape row = fresh.shape();
    row[axis] = 1;
    for (int64_t i = 0; i < std::ssize(kept_); ++i) {
      if (kept_[i] < 0 || kept_[i] >= before_) continue;
      fresh.view(row, fresh.strides(), i * fresh.strides()[axis])
          .copy_from(learned.view(row, learned.strides(), kept_[i] * learned.strides()[axis]));
    }
  }

  void change(NodeProto& node, size_t input, const std::string& name, const Tensor& value) {
    changes.push_back({node.outputs[0], input, make_tensor(name, value)});
    node.inputs[input].clear();
  }

  /// Adapts a constant input at or after the head to the new number of classes: a target shape is
  /// updated and a bias is reinitialised. Any other per-class constant is an error.
  void follow(NodeProto& node, size_t input, ir::Value value, bool is_bias) {
    Shape shape = value.shape();
    if ((node.is("Reshape") && input == 1) || (node.is("Resize") && input == 3)) {
      shape = value.graph().known(value).to_vector<int64_t>();
      if (resize(shape, before_, after_, is_image_))
        change(node, input, node.inputs[input], Tensor::from({std::ssize(shape)}, shape));
    } else if (is_bias && resize(shape, before_, after_, is_image_ && shape.size() > 3)) {
      const Tensor bias =
          random_weight({value.dtype(), shape}, fan_in_, random_bits(~key_, changes.size()));
      keep_rows(value, bias, static_cast<int>(std::ranges::find(shape, after_) - shape.begin()));
      change(node, input, node.inputs[input], bias);
    } else if (before_ > 1 && contains(shape, before_) &&
               (node.is("Gather")
                    ? input == 0
                    : is_float(value.dtype()) && !node.is("Resize") && !node.is("Upsample"))) {
      fail("{} has a constant for each of the {} classes", node.label(), before_);
    }
  }

  /// Updates the declared output shapes. If the model can be lowered on dummy inputs, comparing the
  /// old and new shapes shows which dimensions change.
  void redeclare(const ModelProto& original) {
    std::map<std::string, Shape> old_shapes, new_shapes;
    for (const int64_t length : kExampleLengths) {
      try {
        old_shapes = output_shapes(original, weights_, evaluator_, length);
      } catch (const Error&) {
        continue;
      }
      new_shapes = output_shapes(model, weights_, evaluator_, length);
      break;
    }
    redeclare_outputs(model.graph, [&](ValueInfo& info) {
      if (!later_.contains(info.name) || !info.shape) return false;
      const Shape &old = old_shapes[info.name], &now = new_shapes[info.name];
      if (old.size() != info.shape->size())
        return is_float(info.dtype) && resize(*info.shape, before_, after_, is_image_);
      if (old.size() != now.size()) fail("\"{}\" would change from {} to {}", info.name, old, now);
      for (size_t axis = 0; axis < old.size(); ++axis) {
        if (old[axis] != now[axis] && std::holds_alternative<int64_t>((*info.shape)[axis]))
          (*info.shape)[axis] = now[axis];
      }
      return true;
    });
  }

  const Weights& weights_;
  const ir::Evaluator& evaluator_;
  std::vector<int64_t> kept_;
  std::vector<NodeProto*> path_;  // From the output back to the head.
  std::set<std::string> later_;   // The values that the head leads to.
  ir::Type weight_;
  std::string weight_name_;
  int64_t before_ = 0, after_, fan_in_ = 1;
  uint64_t key_;
  bool is_image_ = false;
};

}  // namespace

std::vector<std::string> replace_head(ModelProto& model, Weights& weights, const NewHead& head,
                                      const ir::Evaluator& evaluator) {
  if (head.classes < 1) fail("classes must be at least 1, but is {}", head.classes);
  if (head.is_pooled) return add_pooled_head(model, weights, head, evaluator);
  Replacement done = within("its head cannot be replaced",
                            [&] { return Replacement(model, weights, head, evaluator); });
  for (const std::string& name : done.dropped) weights.erase(name);
  std::vector<std::string> added;
  for (const Replacement::Change& change : done.changes) {
    if (!is_float(change.tensor->dtype)) continue;
    weights.insert(change.tensor, Weight::Parameter, *done.maker(change.result));
    added.push_back(change.tensor->name);
  }
  model = std::move(done.model);
  return added;
}

}  // namespace onnxgrad::onnx
