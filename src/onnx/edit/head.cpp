// Replaces the last layer, or each of them where branches are summed or joined. The edit is made
// and checked on a copy of the model, which replaces the original only on success.
#include "onnx/edit/head.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/detectors.hpp"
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
        key_(~head.seed),
        detector_(detector_of(original.graph)) {
    const auto output = std::ranges::find_if(model.graph.outputs, is_float, &ValueInfo::dtype);
    if (output == model.graph.outputs.end()) fail("it has no float output");
    output_ = detector_ ? detector_->logits : output->name;
    find_heads(output_, Wiring(original.graph), find_layers(original, weights, evaluator));
    replace_weights();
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
  struct Head {
    NodeProto* node;
    ir::Type weight;
    std::string name;
    int axis;  // Of the weight's classes.
  };

  void rewrite(NodeProto& node, std::string_view type, std::vector<std::string> inputs,
               const NodeAttributes& attributes = {}) {
    node = make_node(type, std::move(inputs), {node.outputs[0]}, attributes);
    node.opset = model.opsets.contains("") ? model.opsets.at("") : kDefaultOpset;
  }

  bool is_for_grid() const { return detector_ && detector_->kind == Detector::Grid; }

  /// The inputs of `node` that carry the classes.
  std::vector<std::string> class_inputs(const NodeProto& node, const Wiring& wiring) const {
    constexpr std::array kPassed{"AveragePool",   "Cast",      "Div",        "Dropout",
                                 "Flatten",       "Gather",    "GatherND",   "GlobalAveragePool",
                                 "GlobalMaxPool", "Identity",  "LogSoftmax", "Mul",
                                 "ReduceMean",    "Relu",      "Reshape",    "Resize",
                                 "Sigmoid",       "Slice",     "Softmax",    "Squeeze",
                                 "Tanh",          "Transpose", "Unsqueeze",  "Upsample"};
    std::vector<std::string> variables = node.inputs;
    std::erase_if(variables, [&](const std::string& name) {
      return name.empty() || wiring.is_constant(name);
    });
    if (!variables.empty() && node.is_standard()) {
      // A grid's levels are joined along the anchors, and within each the classes follow the boxes.
      if (is_for_grid() && node.is("Concat") && integer_of(node, "axis") == 1)
        return {variables.back()};
      if (node.is("Add") || (is_for_grid() && node.is("Concat"))) return variables;
      if ((contains(kPassed, node.op_type) &&
           (variables.size() == 1 || !(node.is("Mul") || node.is("Div")))) ||
          (is_for_grid() && node.is("Split")))
        return {variables[0]};
    }
    fail("\"{}\" comes from {}, and not from a MatMul, Gemm or Conv with a weight", output_,
         node.label());
  }

  /// Walks back from `name` to the last layers. A quantized head becomes a float one, and the
  /// quantization nodes after it are removed.
  void find_heads(const std::string& name, const Wiring& wiring, const std::vector<Layer>& layers) {
    for (std::vector<std::string> open{name}; !open.empty();) {
      NodeProto* node = maker(open.back());
      open.pop_back();
      if (node == nullptr || node->inputs.empty()) fail("no layer leads to \"{}\"", output_);
      if (contains(path_, node) || std::ranges::count(heads_, node, &Head::node) != 0) continue;
      if (const auto layer = std::ranges::find(layers, node->outputs[0], &Layer::result);
          layer != layers.end()) {
        heads_.push_back(
            {node, layer->weight, layer->names[0], node->is("Conv") || layer->convolves() ? 0 : 1});
        if (node->is("MatMul") || node->is("Gemm") || node->is("Conv")) continue;
        rewrite(*node, layer->convolves() ? "Conv" : "MatMul", {layer->input, ""});
        if (layer->convolves()) node->attributes = layer->node.attributes;
      } else if (const Weight* weight = node->is("ConvTranspose") && node->inputs.size() > 1
                                            ? weights_.find(node->inputs[1])
                                            : nullptr;
                 weight != nullptr && weight->storage().rank() > 2) {
        heads_.push_back(
            {node, {weight->proto->dtype, weight->storage().shape()}, weight->name, 1});
      } else {
        if (node->op_type == "QuantizeLinear" || node->op_type == "DequantizeLinear")
          rewrite(*node, "Identity", {node->inputs[0]});
        const std::vector<std::string> inputs = class_inputs(*node, wiring);
        open.insert(open.end(), inputs.rbegin(), inputs.rend());
        path_.push_back(node);
      }
    }
  }

  void replace_weight(Head& head, Constants& constants) {
    NodeProto& node = *head.node;
    if (integer_of(node, "group", 1) != 1) fail("{} is a grouped convolution", node.label());
    Shape& shape = head.weight.shape;
    fan_in_ = element_count(shape) / std::max<int64_t>(before_, 1);
    if (std::exchange(shape[head.axis], after_) != before_)
      fail("its last layers have different numbers of outputs");
    const bool is_transposed = integer_of(node, "transB") != 0;
    if (is_transposed) std::swap(shape[0], shape[1]);
    const Tensor weight = random_weight(head.weight, fan_in_, key_ + (&head - heads_.data()));
    if (!node.inputs[1].empty())
      keep_rows(constants[node.inputs[1]], weight, is_transposed ? 0 : head.axis);
    change(node, 1, head.name, weight);
    later_.insert(node.outputs[0]);
  }

  void replace_weights() {
    before_ = heads_[0].weight.shape[heads_[0].axis];
    if (detector_ && detector_->kind == Detector::Queries) {
      kept_.resize(after_++, -1);
      kept_.push_back(before_ - 1);  // "No object" stays the last class.
    }
    is_image_ =
        heads_[0].node->op_type.starts_with("Conv") &&
        std::ranges::none_of(path_, [](const NodeProto* node) { return node->is("Transpose"); });
    const Wiring wiring(model.graph);
    const ModelProto unchanged = model;
    Constants constants(unchanged, weights_, evaluator_);
    for (Head& head : heads_) replace_weight(head, constants);
    for (NodeProto& node : model.graph.nodes) {
      const bool is_head = std::ranges::count(heads_, &node, &Head::node) != 0;
      if (!is_head && std::ranges::none_of(node.inputs, [&](const std::string& name) {
            return later_.contains(name);
          }))
        continue;
      if (is_head && later_.contains(node.inputs[0]))
        fail("{} reads another of its last layers", node.label());
      if (!node.is_standard()) fail("{} may depend on the classes", node.label());
      const bool is_bias = is_head || (node.is("Add") && contains(path_, &node));
      if (is_for_grid() && !is_bias) {
        if (contains(path_, &node)) follow_channels(node, wiring, constants);
      } else {
        for (size_t i = 0; i < node.inputs.size(); ++i) {
          if (wiring.is_constant(node.inputs[i]))
            follow(node, i, constants[node.inputs[i]], is_bias);
        }
      }
      later_.insert(node.outputs.begin(), node.outputs.end());
    }
    // A binary classifier's Sigmoid becomes a Softmax over the new classes.
    if (before_ == 1 && after_ > 1 && !detector_ && !path_.empty() && path_[0]->is("Sigmoid"))
      rewrite(*path_[0], "Softmax", path_[0]->inputs,
              {{"axis", int64_t{is_image_ || path_[0]->opset < 11 ? 1 : -1}}});
  }

  /// Between a grid's heads and its sigmoid, the classes are the last of the channels along axis 1.
  /// This adapts the one number of a node that says where those end.
  void follow_channels(NodeProto& node, const Wiring& wiring, Constants& constants) {
    const auto adapt = [&](NodeProto& reader, size_t input, int position) {
      if (input >= reader.inputs.size() || !wiring.is_constant(reader.inputs[input])) return;
      const ir::Value value = constants[reader.inputs[input]];
      std::vector<int64_t> numbers = value.graph().known(value).to_vector<int64_t>();
      if (std::ssize(numbers) <= std::max(position, 0)) return;
      int64_t& count = position < 0 ? numbers.back() : numbers[position];
      if (count < before_ || count > INT32_MAX - after_) return;
      count += after_ - before_;
      change(reader, input, reader.inputs[input], Tensor::from(value.shape(), numbers));
    };
    if (node.is("Reshape") && node.inputs.size() > 1) {
      // With an open batch axis, the shape is put together while the model runs.
      NodeProto* parts = wiring.is_constant(node.inputs[1]) ? nullptr : maker(node.inputs[1]);
      parts != nullptr && parts->is("Concat") ? adapt(*parts, 1, 0) : adapt(node, 1, 1);
    }
    if (node.is("Slice")) adapt(node, 2, 0);
    if (node.is("Split")) adapt(node, 1, -1);
    for (Attribute& sizes : node.attributes) {
      if (!node.is("Split") || sizes.name != "split" || sizes.integers.empty()) continue;
      sizes.integers.back() += after_ - before_;
      sizes = make_attribute("split", sizes.integers);
    }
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
      // Nearly all anchors see nothing, so each score starts at 1% (Lin et al., "Focal Loss for
      // Dense Object Detection", 2017).
      if (is_for_grid())
        bias.copy_from(
            Tensor::scalar(DType::Float32, -std::log(99.0)).view(shape, Strides(shape.size(), 0)));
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
    const int64_t boxes = is_for_grid() ? 4 : 0;
    onnx::redeclare(model.graph, [&](ValueInfo& info) {
      if (!later_.contains(info.name) || !info.shape) return false;
      const Shape &old = old_shapes[info.name], &now = new_shapes[info.name];
      if (old.size() != info.shape->size())
        return is_float(info.dtype) &&
               resize(*info.shape, before_ + boxes, after_ + boxes, is_image_);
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
  std::vector<Head> heads_;
  std::string output_;
  int64_t before_ = 0, after_, fan_in_ = 1;
  uint64_t key_;
  std::optional<Detector> detector_;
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
