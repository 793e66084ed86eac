// Finding and counting the gradients that decide the scale.
#include "passes/loss_scaling.hpp"

#include <cmath>
#include <set>

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

/// The value underneath all views of `x` but slices, which would drop elements.
Value beneath(Value x) {
  while (is_view(x.node().op) && x.node().op != Op::Slice) x = x.operand(0);
  return x;
}

/// For each value, whether it is only an intermediate of one operator's elementwise formula. Such a
/// value is no tensor's gradient, and stays in a register as float32.
std::vector<bool> find_inner_values(const Graph& graph, const std::vector<bool>& live) {
  std::vector<bool> inner(graph.value_count()), read(inner.size());
  for (size_t index = 0; index < live.size(); ++index) {
    const Node& node = graph.nodes()[index];
    for (size_t i = 0; live[index] && i < node.inputs.size(); ++i) {
      const ValueId id = node.inputs[i];
      const Node& maker = graph.producer(id);
      inner[id] = !read[id] && node.op == Op::Elementwise && maker.op == Op::Elementwise &&
                  node.origin == maker.origin && node.types[0].dtype == maker.types[0].dtype;
      read[id] = true;
    }
  }
  return inner;
}

}  // namespace

Values tracked_gradients(Value scale, const Values& gradients, Tracking tracking,
                         const std::vector<std::string>& listed) {
  Graph& graph = scale.graph();
  const std::vector<bool> live = find_live(graph, gradients);
  const std::vector<bool> inner = find_inner_values(graph, live);
  std::vector<bool> scaled(graph.value_count());
  scaled[scale.id()] = true;
  std::set<ValueId> all, products, chosen;
  std::set<std::string> found;
  for (size_t index = 0; index < live.size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (!live[index] || std::ranges::none_of(node.inputs, [&](ValueId id) { return scaled[id]; }))
      continue;
    for (int i = 0; i < std::ssize(node.types); ++i) {
      const ValueId id = node.first_result + i;
      const bool is_half = node.types[i].dtype == DType::Float16;
      scaled[id] = true;
      if (is_half && !is_view(node.op) && !inner[id]) all.insert(id);
      if (is_half && (is_matmul_or_conv(node.op) || node.op == Op::AttentionGrad))
        products.insert(id);
      if (node.op != Op::Proxy) continue;
      chosen.insert(beneath(Value(graph, id)).id());
      if (is_half) found.insert(node.get<Name>().text);
    }
  }
  if (all.empty()) {
    fail(
        "automatic loss scaling needs a float16 gradient, and this step has none. Only precision "
        "\"fp16\", on matmuls and convolutions, and float16 models have them");
  }
  for (const std::string& name : listed) {
    if (!found.contains(name))
      fail("the loss scale tracks \"{}\", which gets no float16 gradient", name);
  }
  // In a model of one layer, the backward matmuls make only weight gradients, which are float32.
  // `products` is then empty, so all gradients are tracked.
  if (tracking != Tracking::OnlyProxies)
    chosen.merge(tracking == Tracking::All || products.empty() ? all : products);
  Values values;
  for (const ValueId id : chosen) values.emplace_back(graph, id);
  return values;
}

Value count_large(Graph& graph, const Values& values, double limit) {
  // Round the limit up to a float, which changes no float's comparison with it.
  auto rounded = static_cast<float>(limit);
  if (rounded < limit) rounded = std::nextafter(rounded, INFINITY);
  Values counts;
  for (const Value x : values) {
    const Value floats = x.dtype() == DType::Float64 ? cast(x, DType::Float32) : beneath(x);
    counts.push_back(graph.add(Op::OverflowCount, {floats}, {{DType::Int64, {}}}, rounded));
  }
  Value total = scalar(graph, DType::Int64, 0);
  for (const Value count : counts) total = total + count;
  return total;
}

Value is_too_high(Value lower, Value upper, double threshold) {
  return cast(upper, DType::Float64) * (1 - threshold) > cast(lower, DType::Float64) * threshold;
}

}  // namespace onnxgrad::ir
