// The type and shape invariants of each primitive.
#include "graph/verify.hpp"

#include "core/fail.hpp"
#include "graph/printer.hpp"

namespace onnxgrad::ir {
namespace {

bool is_valid(const Graph& graph, const Node& node) {
  if (std::ranges::any_of(node.inputs, [&](ValueId id) { return id >= node.first_result; })) {
    return false;
  }
  if (is_effect(node.op)) return node.types.empty();
  const auto operand = [&](size_t index) -> const Type& { return graph.type(node.inputs[index]); };
  const Type& result = node.types.at(0);
  if (is_view(node.op) && operand(0).dtype != result.dtype) return false;
  switch (node.op) {
    case Op::Elementwise:
      return std::ssize(node.inputs) == info(node.get<ScalarOp>()).operands &&
             std::ranges::all_of(node.inputs,
                                 [&](ValueId id) { return graph.type(id).shape == result.shape; });
    case Op::Reshape: return element_count(operand(0).shape) == element_count(result.shape);
    case Op::Transpose: return permuted(operand(0).shape, node.get<Axes>()) == result.shape;
    case Op::Broadcast: return broadcast_shapes(operand(0).shape, result.shape) == result.shape;
    case Op::Reduce: return broadcast_shapes(operand(0).shape, result.shape) == operand(0).shape;
    case Op::Assemble: return node.get<Regions>().size() + 1 == node.inputs.size();
    case Op::Scatter: return operand(1).dtype == DType::Int64 && operand(0) == result;
    case Op::Gather:
    case Op::CrossEntropy: return operand(1).dtype == DType::Int64;
    case Op::MatMul:
      return operand(0).shape.size() == result.shape.size() &&
             operand(1).shape.size() == result.shape.size() &&
             operand(0).shape.back() == operand(1).shape.end()[-2];
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return std::ssize(result.shape) == node.get<Window>().rank() + 2;
    default: return true;
  }
}

}  // namespace

void verify(const Graph& graph) {
  for (const Node& node : graph.nodes()) {
    if (!is_valid(graph, node)) fail("internal error: invalid node {}", to_string(node));
  }
}

}  // namespace onnxgrad::ir
