// Dropping dead nodes and expanding definitions. The graph itself merges equal nodes.
#include "passes/simplify.hpp"

#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

/// Whether a batched matmul is so small that a fused multiply and sum beats a GEMM kernel.
bool suits_expression(Value a, Value b, const Target::TinyMatmul& limits) {
  const std::array sizes{a.size(-2), a.size(-1), b.size(-1)};
  const auto ones = std::ranges::count(sizes, 1);
  const int64_t max_volume = ones > 0 ? limits.max_vector_volume : limits.max_volume;
  return a.size() >= limits.min_batch * sizes[0] * sizes[1] &&
         (ones > 1 || sizes[0] * sizes[1] <= max_volume / sizes[2]);
}

/// `x`, read from the narrow state that it is a view of the widening of, if there is one.
Value as_stored(Value x) {
  const Node& node = x.node();
  if (!is_view(node.op)) return unwidened(x);
  const Value inner = as_stored(x.operand(0));
  if (inner.dtype() == x.dtype()) return x;
  return x.graph().add(node.op, {inner}, {{inner.dtype(), x.shape()}}, node.attributes);
}

/// Lets a node read narrow state where it lies, so that no float32 copy of a weight is made. It
/// returns nothing if the node stays as it is.
Values reading_narrow_state(const Node& node, Values x) {
  const bool is_conv = node.op == Op::Conv || node.op == Op::ConvDataGrad;
  if (!is_conv && node.op != Op::MatMul && node.op != Op::Gather && !node.is(ScalarOp::Cast))
    return {};
  bool has_changed = false;
  for (Value& each : std::span(x).subspan(is_conv ? 1 : 0)) {
    const DType given = each.dtype();
    each = as_stored(each);
    has_changed = has_changed || each.dtype() != given;
  }
  if (!has_changed) return {};
  Type type = node.types[0];
  if (node.is(ScalarOp::Cast)) return {cast(x[0], type.dtype)};
  if (node.op == Op::Gather) type.dtype = x[0].dtype();
  return {cast(x[0].graph().add(node.op, x, {type}, node.attributes), node.types[0].dtype)};
}

/// The node's results in simpler primitives, or none if it stays as it is.
Values definition_of(const Node& node, const Values& x, const Target& target) {
  const auto lacks_kernel = [&] { return wide(x[0].dtype()) != DType::Float32; };
  switch (node.op) {
    case Op::Proxy:
    case Op::StopGradient: return {x[0]};
    case Op::Norm: {
      const Normalized result = norm_definition(x[0], x[1], x[2], node.get<Normalization>());
      return {cast(result.y, node.types[0].dtype), result.mean, result.variance};
    }
    case Op::MatMul:
      if (lacks_kernel() || suits_expression(x[0], x[1], target.tiny_matmul))
        return {cast(matmul_definition(widen(x[0]), widen(x[1])), node.types[0].dtype)};
      break;
    case Op::QuantizedMatMul:
      if (const auto& form = node.get<Quantization>();
          x[2].dtype() != DType::Float32 || !target.unpacks(form))
        return {
            quantized_matmul_definition(x[0], QuantizedWeight::of(x), form, node.types[0].dtype)};
      break;
    case Op::Softmax:
      if (lacks_kernel()) return {softmax_definition(x[0])};
      break;
    case Op::LogSoftmax:
      if (lacks_kernel()) return {log_softmax_definition(x[0])};
      break;
    case Op::CrossEntropy:
      if (lacks_kernel()) {
        const ClassLoss result = cross_entropy_definition(x[0], x[1]);
        return {result.loss, result.log_sum_exp};
      }
      break;
    default: break;
  }
  return {};
}

}  // namespace

std::vector<bool> find_live(const Graph& graph, const Values& roots) {
  std::vector<bool> needed(graph.value_count());
  for (const Value root : roots) {
    if (root) needed[root.id()] = true;
  }
  std::vector<bool> live(graph.nodes().size());
  for (size_t index = live.size(); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    live[index] = is_effect(node.op) && !node.withdrawn;
    for (size_t i = 0; i < node.types.size(); ++i) {
      if (needed[node.first_result + i]) live[index] = true;
    }
    if (!live[index]) continue;
    for (const ValueId input : node.inputs) needed[input] = true;
  }
  return live;
}

std::unique_ptr<Graph> rewritten(const Graph& source, const Rewrite& rewrite) {
  auto result = std::make_unique<Graph>();
  const std::vector<bool> live = find_live(source);
  Values copies(source.value_count()), operands;
  for (size_t index = 0; index < live.size(); ++index) {
    if (!live[index]) continue;
    const Node& node = source.nodes()[index];
    result->phase = node.phase;
    result->origin = node.origin;
    operands.clear();
    for (const ValueId input : node.inputs) operands.push_back(copies[input]);
    const Values results = rewrite(node, operands);
    std::ranges::copy(results, copies.begin() + node.first_result);
    if (!results.empty()) continue;
    const Value first = result->add(node.op, operands, node.types, node.attributes);
    for (int i = 0; i < std::ssize(node.types); ++i)
      copies[node.first_result + i] = first.sibling(i);
  }
  return result;
}

std::unique_ptr<Graph> simplify(const Graph& source, const Target& target) {
  return rewritten(source, [&](const Node& node, const Values& operands) {
    const Values defined = definition_of(node, operands, target);
    return defined.empty() ? reading_narrow_state(node, operands) : defined;
  });
}

}  // namespace onnxgrad::ir
