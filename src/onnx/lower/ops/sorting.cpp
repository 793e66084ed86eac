// TopK and Unique. The sort is a host call that yields indices, and the rest is ordinary graph.
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Values top_k(Node& node) {
  const int axis = node.axis("axis", -1, node.input(0).rank());
  const Value x = move_axis(node.input(0), axis, -1);
  const int64_t count = node.opset() < 10 ? node.integer("k") : node.known_integer(1);
  if (count < 0 || count > x.size(-1))
    fail("k is {}, but axis {} has {} elements", count, axis, x.size(-1));
  node.attribute("sorted");  // They always are.
  const Value order = sorted_order(unsqueeze(x, -1), count, node.flag("largest", true));
  return {move_axis(gather_along(x, order, x.rank() - 1), -1, axis), move_axis(order, -1, axis)};
}

/// The inverse of a permutation.
Value inverted(Value order) {
  return scatter(full_like(order, 0), order, iota_along(order, 0), 0, Combiner::Replace);
}

Values unique(Node& node) {
  const Value x = node.proto().find("axis") != nullptr ? node.input(0) : flat(node.input(0));
  const int axis = node.axis("axis", 0, x.rank());
  const Value rows = join_axes(move_axis(x, axis, 0), 1, x.rank() - 1);
  const Value order = sorted_order(rows, rows.size(0));
  const Value own = gather(rows, order, 0);
  const Value before = gather(own, relu(iota_along(order, 0) - 1), 0);
  const Value same = logical_or(equal(own, before), logical_and(is_nan(own), is_nan(before)));
  const Value is_new = logical_or(logical_not(squeeze(reduce(Combiner::Min, same, {1}), 1)),
                                  equal(iota_along(order, 0), 0));
  Value firsts = gather(order, true_positions(is_new), 0);
  Value groups =
      gather(cumulative(cast(is_new, DType::Int64), 0, operator+, 0) - 1, inverted(order), 0);
  if (!node.flag("sorted", true)) {
    const Value by_appearance = sorted_order(unsqueeze(firsts, 1), firsts.size());
    firsts = gather(firsts, by_appearance, 0);
    groups = gather(inverted(by_appearance), groups, 0);
  }
  return {gather(x, firsts, axis), firsts, groups,
          scatter(full_like(firsts, 0), groups, full_like(groups, 1), 0, Combiner::Sum)};
}

}  // namespace

void add_sorting(Registry& registry) {
  registry.add("TopK", "ds", top_k);
  registry.add("Unique", "d", unique);
}

}  // namespace onnxgrad::onnx
