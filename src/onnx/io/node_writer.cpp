// Element type inference for nodes. Most results have the type of the first input.
#include "onnx/io/node_writer.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::onnx {
namespace {

DType numbered(const NodeProto& node, std::string_view name, DType fallback) {
  const Attribute* found = node.find(name);
  return found != nullptr && found->integers.size() == 1 ? dtype_numbered(found->integers[0])
                                                         : fallback;
}

DType constant_type(const NodeProto& node) {
  if (const Attribute* value = node.find("value"); value != nullptr && value->tensor)
    return value->tensor->dtype;
  return node.find("value_int") != nullptr || node.find("value_ints") != nullptr ? DType::Int64
                                                                                 : DType::Float32;
}

}  // namespace

DType cast_target(const NodeProto& node) {
  if (const Attribute* to = node.find("to"); to != nullptr && to->texts.size() == 1) {
    if (to->texts[0] == "FLOAT8_143") return DType::Float8E4M3FNUZ;
    if (to->texts[0] == "FLOAT8_152") return DType::Float8E5M2FNUZ;
  }
  return numbered(node, "to", DType::Undefined);
}

DType NodeWriter::type_of(const std::vector<std::string>& names, size_t index) const {
  const auto found = index < names.size() ? types.find(names[index]) : types.end();
  return found != types.end() ? found->second : DType::Undefined;
}

DType NodeWriter::result_type(const NodeProto& node, size_t index) const {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return contains(names, node.op_type);
  };
  const DType first = type_of(node.inputs, 0);
  if (is({"Cast", "Pow2ScaleThenCast", "CastThenPow2Scale"})) return cast_target(node);
  if (is({"LossScaleUpdate"})) return numbered(node, "updateFactorDType", first);
  if (!node.is_standard()) return first;
  if (is({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}))
    return DType::Bool;
  if (is({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})) return DType::Int64;
  if (is({"Constant", "ConstantOfShape"})) return constant_type(node);
  if (is({"Where", "CastLike", "RMSNormalization", "DequantizeLinear"}))
    return type_of(node.inputs, 1);
  if (is({"OneHot", "QuantizeLinear"})) return type_of(node.inputs, 2);
  if (is({"Conv", "ConvTranspose", "MatMul"}) && is_float8(first)) return DType::Float16;
  if (index > 0 && is({"MaxPool", "TopK", "Unique"})) return DType::Int64;
  if (index > 0 && is({"Dropout"})) return DType::Bool;
  if (index > 0 && is({"LayerNormalization"})) return numbered(node, "stash_type", DType::Float32);
  for (const Attribute& attribute : node.attributes) {
    if (!attribute.graph) continue;
    const size_t place = index + (is({"Loop"}) ? 1 : 0);
    if (place < attribute.graph->outputs.size())
      return type_of({attribute.graph->outputs[place].name}, 0);
  }
  return is({"EyeLike"}) ? numbered(node, "dtype", first) : first;
}

void NodeWriter::add(NodeProto node) {
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    if (!node.outputs[index].empty()) types[node.outputs[index]] = result_type(node, index);
  }
  nodes.push_back(std::move(node));
}

DType NodeWriter::dtype(const std::string& name) const {
  const DType found = type_of({name}, 0);
  if (found == DType::Undefined) fail("the type of \"{}\" is not known", name);
  return found;
}

Shape NodeWriter::shape(const std::string& name) {
  was_asked_for_shape = true;
  fail("the shape of \"{}\" is not known until the model runs", name);
}

std::string NodeWriter::new_name(std::string_view op) {
  for (;;) {
    std::string name = fmt::format("{}_{}", op, names_made_++);
    if (types.emplace(name, DType::Undefined).second) return name;
  }
}

}  // namespace onnxgrad::onnx
