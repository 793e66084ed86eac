// Operators that combine elements along axes.
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

using Reduction = Value (*)(Value, const Axes&);

Value reduce_node(Node& node, Reduction reduction) {
  const Value x = node.input(0);
  const Integers given = node.integers("axes", 1).value_or(Integers());
  const bool takes_all = !node.flag("noop_with_empty_axes") && given.empty();
  const Axes axes = takes_all ? axis_range(0, x.rank()) : normalize_axes(given, x.rank());
  const Value y = cast(reduction(widen(x), axes), x.dtype());
  return node.flag("keepdims", true) ? y : drop_axes(y, axes);
}

Value as_float(Value x) { return is_float(x.dtype()) ? x : cast(x, DType::Float64); }

Value arg_node(Node& node, Combiner combiner) {
  const Value x = node.input(0);
  const int axis = node.axis("axis", 0, x.rank());
  if (x.size(axis) == 0) fail("axis {} of {} is empty", axis, x.shape());
  const Value y = arg_reduce(combiner, x, axis, node.flag("select_last_index"));
  return node.flag("keepdims", true) ? y : squeeze(y, axis);
}

Value cumulative_node(Node& node, Value (*combine)(Operand, Operand), double neutral) {
  const Value x = node.input(0);
  const int axis = normalize_axis(node.known_integer(1), x.rank());
  return cast(
      cumulative(widen(x), axis, combine, neutral, node.flag("reverse"), node.flag("exclusive")),
      x.dtype());
}

Value log_add_exp(Operand a, Operand b) {
  const Value larger = maximum(a, b);
  const Value is_finite = abs(larger) < INFINITY;
  return larger + select(is_finite, log1p(exp(-abs(select(is_finite, a - b, 0)))), 0);
}

}  // namespace

void add_reductions(Registry& registry) {
  const auto add = [&](const char* name, Reduction reduction) {
    registry.add(name, "ds", [reduction](Node& node) { return reduce_node(node, reduction); });
  };
  add("ReduceSum", sum);
  add("ReduceMean", mean);
  add("ReduceMax", [](Value x, const Axes& axes) { return reduce(Combiner::Max, x, axes); });
  add("ReduceMin", [](Value x, const Axes& axes) { return reduce(Combiner::Min, x, axes); });
  add("ReduceProd", [](Value x, const Axes& axes) { return reduce(Combiner::Product, x, axes); });
  add("ReduceSumSquare", [](Value x, const Axes& axes) { return sum(square(x), axes); });
  add("ReduceL1", [](Value x, const Axes& axes) { return sum(abs(x), axes); });
  add("ReduceL2",
      [](Value x, const Axes& axes) { return root_of_sum(sum(square(as_float(x)), axes), 2); });
  add("ReduceLogSum", [](Value x, const Axes& axes) { return log(sum(as_float(x), axes)); });
  add("ReduceLogSumExp", [](Value x, const Axes& axes) { return log_sum_exp(as_float(x), axes); });
  registry.add("ArgMax", "s", [](Node& node) { return arg_node(node, Combiner::Max); });
  registry.add("ArgMin", "s", [](Node& node) { return arg_node(node, Combiner::Min); });
  registry.add("CumSum", "ds", [](Node& node) { return cumulative_node(node, operator+, 0); });
  registry.add("CumProd", "ds", [](Node& node) { return cumulative_node(node, operator*, 1); });
  registry.add("LogCumSumExp", "d", [](Node& node) {
    const Value x = node.input(0);
    return cast(cumulative(widen(x), node.axis("axis", 0, x.rank()), log_add_exp, -INFINITY),
                x.dtype());
  });
}

}  // namespace onnxgrad::onnx
