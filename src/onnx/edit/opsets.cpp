// Most opset changes only turn an attribute into an input. kMoves lists those.
#include "onnx/edit/opsets.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

using OpNames = std::initializer_list<std::string_view>;

/// From opset `version` on, this attribute of `op` is its input number `input`.
struct Move {
  std::string_view op;  // A prefix, if it ends in "*".
  std::string_view attribute;
  int64_t version;
  size_t input;

  bool applies_to(const NodeProto& node) const {
    return op.ends_with('*')
               ? node.op_type.starts_with(op.substr(0, op.size() - 1)) && !node.is("ReduceSum")
               : node.is(op);
  }
};

constexpr Move kMoves[] = {
    {"Reshape", "shape", 5, 1}, {"Slice", "starts", 10, 1},  {"Slice", "ends", 10, 2},
    {"Slice", "axes", 10, 3},   {"TopK", "k", 10, 1},        {"Clip", "min", 11, 1},
    {"Clip", "max", 11, 2},     {"Pad", "pads", 11, 1},      {"Pad", "paddings", 11, 1},
    {"Pad", "value", 11, 2},    {"Dropout", "ratio", 12, 1}, {"ReduceSum", "axes", 13, 1},
    {"Split", "split", 13, 1},  {"Squeeze", "axes", 13, 1},  {"Unsqueeze", "axes", 13, 1},
    {"Reduce*", "axes", 18, 1}};

int64_t first_version(const NodeProto& node) {
  static const std::vector<std::pair<int64_t, std::vector<std::string_view>>> kLater{
      {1, {"Identity"}},
      {8, {"Expand"}},
      {9,
       {"Atanh", "Compress", "ConstantOfShape", "Cosh", "Erf", "EyeLike", "IsNaN", "NonZero",
        "OneHot", "Shrink", "Sign", "Sinh", "Where"}},
      {10, {"IsInf", "Mod", "ThresholdedRelu"}},
      {11,
       {"CumSum", "Equal", "GatherElements", "GatherND", "Range", "Round", "ScatterElements",
        "ScatterND"}},
      {12,
       {"Celu", "GreaterOrEqual", "LessOrEqual", "NegativeLogLikelihoodLoss",
        "SoftmaxCrossEntropyLoss"}},
      {14, {"HardSwish", "Trilu"}},
      {15, {"CastLike"}},
      {17, {"LayerNormalization"}},
      {18, {"Mish"}},
      {20, {"Gelu"}},
      {21, {"GroupNormalization"}},
      {23, {"RMSNormalization"}},
      {24, {"Swish"}}};
  for (const auto& [version, names] : kLater) {
    if (contains(names, node.op_type)) return version;
  }
  return 7;  // From then on, operands broadcast as in NumPy.
}

void remove_attributes(NodeProto& node, OpNames names) {
  std::erase_if(node.attributes,
                [&](const Attribute& attribute) { return contains(names, attribute.name); });
}

void move_to_input(NodeProto& node, const Move& move, NodeWriter& writer) {
  const Attribute& attribute = *node.find(move.attribute);
  if (!attribute.floats.empty() || !attribute.integers.empty()) {
    const Symbol data = writer.symbols(node.inputs).at(0);
    const Symbol moved =
        attribute.floats.empty()
            ? data.constant(Tensor::from({std::ssize(attribute.integers)}, attribute.integers))
            : data.constant(attribute.floats[0]);
    node.inputs.resize(std::max(node.inputs.size(), move.input + 1));
    node.inputs[move.input] = moved.name();
  }
  remove_attributes(node, {move.attribute});
}

/// Before opset 13, Softmax, LogSoftmax and Hardmax flatten all axes from `axis` on into one.
void add_old_softmax(NodeProto node, NodeWriter& writer) {
  const Attribute* given = node.find("axis");
  const int64_t axis = given != nullptr && !given->integers.empty() ? given->integers[0] : 1;
  if (axis == -1) return writer.add(std::move(node));
  const Symbol x = writer.symbols(node.inputs).at(0);
  const Symbol rows = call(node.op_type, {call("Flatten", {x}, {{"axis", axis}})});
  writer.add(make_node("Reshape", {rows.name(), call("Shape", {x}).name()}, node.outputs));
}

}  // namespace

int64_t opset_needed(const NodeProto& node, const NodeWriter& writer) {
  int64_t needed = first_version(node);
  for (const Move& move : kMoves) {
    if (move.applies_to(node) && node.inputs.size() > move.input)
      needed = std::max(needed, move.version);
  }
  for (const auto* names : {&node.inputs, &node.outputs}) {
    for (size_t i = 0; i < names->size(); ++i) {
      const DType dtype = writer.type_of(*names, i);
      needed = std::max<int64_t>(needed, is_float8(dtype)           ? 19
                                         : dtype == DType::BFloat16 ? 13
                                         : is_integer(dtype)        ? 9
                                                                    : 1);
    }
  }
  return needed;
}

void add_converted(NodeProto node, int64_t from, int64_t to, NodeWriter& writer) {
  const auto passes = [&](int64_t version, OpNames ops) {
    return from < version && version <= to && contains(ops, node.op_type);
  };
  if (!node.is_standard()) return writer.add(std::move(node));
  if (passes(9, {"Scan"}) || passes(10, {"Upsample"}) || passes(11, {"Resize"}) ||
      passes(20, {"DFT", "GridSample"}) || passes(21, {"GroupNormalization"}) ||
      (passes(7, {node.op_type}) && node.find("broadcast") != nullptr &&
       node.find("axis") != nullptr)) {
    fail("the export needs opset {}, and this node of opset {} cannot be converted to it", to,
         from);
  }
  if (passes(7, {node.op_type}))
    remove_attributes(node, {"broadcast", "consumed_inputs", "is_test", "output_sequence"});
  if (passes(9, {"BatchNormalization"})) remove_attributes(node, {"spatial"});
  if (passes(12, {"Dropout"}))
    remove_attributes(node, {"ratio"});  // Nothing is dropped in an export.
  for (const Move& move : kMoves) {
    if (move.version <= to && move.applies_to(node) && node.find(move.attribute) != nullptr)
      move_to_input(node, move, writer);
  }
  if (passes(11, {"Scatter"})) {
    node = make_node("ScatterElements", node.inputs, node.outputs, attributes_of(node));
  } else if (passes(11, {"OneHot"})) {
    // Before opset 11 a negative index was out of range, and later it counts from the end. Replace
    // it by a huge one, which stays out of range.
    const Symbol indices = call("Cast", {writer.symbols(node.inputs).at(0)},
                                {{"to", static_cast<int64_t>(DType::Int64)}});
    node.inputs[0] = call("Where", {call("Less", {indices, indices.constant(0)}),
                                    indices.constant(0x1p62), indices})
                         .name();
  } else if (passes(13, {"Softmax", "LogSoftmax", "Hardmax"})) {
    return add_old_softmax(std::move(node), writer);
  } else if (passes(16, {"RoiAlign"})) {
    node.attributes.push_back(
        make_attribute("coordinate_transformation_mode", "output_half_pixel"));
  } else if (to >= 18 && node.is("Split") && node.inputs.size() < 2 &&
             node.find("num_outputs") == nullptr) {
    node.attributes.push_back(make_attribute("num_outputs", std::ssize(node.outputs)));
  }
  writer.add(std::move(node));
}

}  // namespace onnxgrad::onnx
