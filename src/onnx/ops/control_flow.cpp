// Branches and loops. They are followed while lowering, and guards record the way taken.
#include "onnx/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

constexpr int64_t kMostTrips = 100000;

Values branch(Node& node) {
  node.attribute("then_branch");
  node.attribute("else_branch");
  return node.subgraph(node.known_number(0) != 0 ? "then_branch" : "else_branch", {});
}

Values loop(Node& node) {
  Graph& graph = node.graph();
  Values carried;
  for (size_t i = 2; i < node.inputs().size(); ++i) carried.push_back(node.input(i));
  const double trips = node.optional(0) ? node.known_number(0) : kMostTrips + 1;
  const bool has_condition = static_cast<bool>(node.optional(1));
  Value condition = has_condition ? node.input(1) : scalar(graph, DType::Bool, 1);
  const Attribute* body = node.attribute("body");
  if (body == nullptr || !body->graph || body->graph->outputs.size() <= carried.size()) {
    fail("its body must return a condition and {} carried values", carried.size());
  }
  std::vector<Values> scanned(body->graph->outputs.size() - 1 - carried.size());
  for (int64_t trip = 0; static_cast<double>(trip) < trips; ++trip) {
    if (has_condition && graph.known(condition).item() == 0) break;
    if (trip == kMostTrips) fail("a loop of more than {} trips is not supported", kMostTrips);
    Values arguments{scalar(graph, DType::Int64, static_cast<double>(trip)), condition};
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    const Values results = node.subgraph("body", arguments);
    condition = results[0];
    std::copy_n(results.begin() + 1, carried.size(), carried.begin());
    for (size_t i = 0; i < scanned.size(); ++i)
      scanned[i].push_back(results[1 + carried.size() + i]);
  }
  for (const Values& all : scanned) {
    const ValueInfo& declared = body->graph->outputs[carried.size() + 1];
    Type none{declared.dtype == DType::Undefined ? DType::Float32 : declared.dtype, {0}};
    for (const Dimension& size : declared.shape.value_or(std::vector<Dimension>())) {
      none.shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 0);
    }
    carried.push_back(all.empty() ? full(graph, none, 0) : stack(all, 0));
  }
  return carried;
}

}  // namespace

void add_control_flow(Registry& registry) {
  registry.add("If", "s", branch);
  registry.add("Loop", "ssd", loop);
}

}  // namespace onnxgrad::onnx
