// Operators that combine elements along axes.
#include "onnx/node.hpp"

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

/// The gradient at zero is zero.
Value euclidean_norm(Value x, const Axes& axes) {
  const Value total = sum(square(as_float(x)), axes);
  return select(equal(total, 0), 0, sqrt(select(equal(total, 0), 1, total)));
}

Value arg_node(Node& node, Combiner combiner) {
  const Value x = node.input(0);
  const int axis = node.axis("axis", 0, x.rank());
  if (x.size(axis) == 0) fail("axis {} of {} is empty", axis, x.shape());
  const Value y = arg_reduce(combiner, x, axis, node.flag("select_last_index"));
  return node.flag("keepdims", true) ? y : squeeze(y, axis);
}

/// Each round adds what lies twice as far back.
Value cumulative_sum(Node& node) {
  const int axis = normalize_axis(static_cast<int64_t>(node.known_number(1)), node.input(0).rank());
  const bool reverse = node.flag("reverse");
  Value x = widen(node.input(0));
  const auto shifted = [&](int64_t distance) {
    Integers gained(x.rank(), 0);
    Integers lost = gained;
    gained[axis] = distance;
    lost[axis] = -distance;
    return pad(x, reverse ? lost : gained, reverse ? gained : lost,
               scalar(x.graph(), x.dtype(), 0));
  };
  if (node.flag("exclusive") && x.size(axis) > 0) x = shifted(1);
  for (int64_t distance = 1; distance < x.size(axis); distance *= 2) x = x + shifted(distance);
  return cast(x, node.input(0).dtype());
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
  add("ReduceL2", euclidean_norm);
  add("ReduceLogSum", [](Value x, const Axes& axes) { return log(sum(as_float(x), axes)); });
  add("ReduceLogSumExp", [](Value x, const Axes& axes) { return log_sum_exp(as_float(x), axes); });
  registry.add("ArgMax", "s", [](Node& node) { return arg_node(node, Combiner::Max); });
  registry.add("ArgMin", "s", [](Node& node) { return arg_node(node, Combiner::Min); });
  registry.add("CumSum", "ds", cumulative_sum);
}

}  // namespace onnxgrad::onnx
