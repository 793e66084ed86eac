// If, Loop and Scan. Only the taken branch is lowered and loops are unrolled. Guards check at run
// time that the conditions and trip counts are still the same.
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kMostTrips = 100;
#else
constexpr int64_t kMostTrips = 100000;
#endif

Values branch(Node& node) {
  node.attribute("then_branch");
  node.attribute("else_branch");
  return node.subgraph(node.known_number(0) != 0 ? "then_branch" : "else_branch", {});
}

/// Stacks a scan output over the iterations. With none, its type is what the body declares.
Value stacked(Graph& graph, const Values& all, const ValueInfo& declared) {
  if (std::ranges::any_of(all, is_list))
    fail("\"{}\" is stacked, so it must be a tensor", declared.name);
  if (!all.empty()) return stack(all, 0);
  Type none{declared.dtype == DType::Undefined ? DType::Float32 : declared.dtype, {0}};
  for (const Dimension& size : declared.shape.value_or(std::vector<Dimension>())) {
    none.shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 0);
  }
  return full(graph, none, 0);
}

/// Whether the body returns its input condition unchanged, so that the loop cannot exit early.
bool passes_condition_on(const GraphProto& body) {
  std::string name = body.outputs[0].name;
  for (auto node = body.nodes.rbegin(); node != body.nodes.rend(); ++node) {
    if (node->is("Identity") && node->inputs.size() == 1 && contains(node->outputs, name))
      name = node->inputs[0];
  }
  return body.inputs.size() > 1 && name == body.inputs[1].name;
}

Values loop(Node& node) {
  Graph& graph = node.graph();
  Values carried;
  for (size_t i = 2; i < node.inputs().size(); ++i) carried.push_back(node.input(i));
  const double trips = node.optional(0) ? node.known_number(0) : kMostTrips + 1;
  const bool has_condition = static_cast<bool>(node.optional(1));
  Value condition = has_condition ? node.input(1) : scalar(graph, DType::Bool, 1);
  const GraphProto& body = node.body("body");
  if (body.outputs.size() <= carried.size()) {
    fail("its body must return a condition and {} carried values", carried.size());
  }
  std::vector<Values> scanned(body.outputs.size() - 1 - carried.size());
  const bool takes_all = !has_condition || passes_condition_on(body);
  for (int64_t trip = 0; static_cast<double>(trip) < trips; ++trip) {
    if (has_condition && graph.known(condition).item() == 0) break;
    Values arguments{scalar(graph, DType::Int64, static_cast<double>(trip)), condition};
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    const Values results = node.subgraph("body", arguments);
    if (trip == kMostTrips || (takes_all && trips > kMostTrips))
      fail("a loop of more than {} trips is not supported", kMostTrips);
    condition = results[0];
    std::copy_n(results.begin() + 1, carried.size(), carried.begin());
    for (size_t i = 0; i < scanned.size(); ++i)
      scanned[i].push_back(results[1 + carried.size() + i]);
  }
  for (const Values& all : scanned) {
    carried.push_back(stacked(graph, all, body.outputs[carried.size() + 1]));
  }
  return carried;
}

/// Entry `index` of a list of attributes, which is 0 if the list is absent.
int64_t entry_of(Node& node, const char* name, size_t index) {
  const std::optional<Integers> list = node.integers(name);
  if (list && index >= list->size()) fail("{} is {}, which is too short", name, *list);
  return list ? (*list)[index] : 0;
}

/// `inputs` are the states and then what is scanned. Only the first `limit` steps are taken.
Values scan_once(Node& node, const Values& inputs, int64_t limit = kMostTrips) {
  const int64_t sources = node.integer("num_scan_inputs");
  const int64_t states = std::ssize(inputs) - std::max<int64_t>(sources, 0);
  const GraphProto& body = node.body("body");
  if (sources < 1 || states < 0 || std::ssize(body.outputs) < states)
    fail("num_scan_inputs is {}, which does not fit its inputs and its body", sources);
  Values series;
  for (int64_t i = 0; i < sources; ++i) {
    const Value x = inputs[states + i];
    series.push_back(
        move_axis(x, normalize_axis(entry_of(node, "scan_input_axes", i), x.rank()), 0));
    if (series[i].size(0) != series[0].size(0))
      fail("what it scans has the lengths {} and {}", series[0].size(0), series[i].size(0));
  }
  if (series[0].size(0) > kMostTrips)
    fail("a scan of more than {} steps is not supported", kMostTrips);
  const int64_t steps = std::min(series[0].size(0), limit);
  Values results(inputs.begin(), inputs.begin() + states);
  std::vector<Values> scanned(body.outputs.size() - states);
  const char* directions = node.opset() < 9 ? "directions" : "scan_input_directions";
  node.attribute(directions);
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t i = 0; i < sources; ++i) {
      results.push_back(
          pick(series[i], 0, entry_of(node, directions, i) != 0 ? steps - 1 - step : step));
    }
    results = node.subgraph("body", results);
    for (size_t i = 0; i < scanned.size(); ++i) scanned[i].push_back(results[states + i]);
    results.resize(states);
  }
  for (size_t i = 0; i < scanned.size(); ++i) {
    if (entry_of(node, "scan_output_directions", i) != 0) std::ranges::reverse(scanned[i]);
    const Value all = stacked(node.graph(), scanned[i], body.outputs[states + i]);
    results.push_back(
        move_axis(all, 0, normalize_axis(entry_of(node, "scan_output_axes", i), all.rank())));
  }
  return results;
}

/// Scan of opset 8, where every tensor has a leading batch axis and each sample may have its own
/// length.
Values scan_each_sample(Node& node) {
  const int64_t batch = node.input(1).size(0);
  const Integers lengths = node.optional(0) ? node.known_integers(0) : Integers(batch, kMostTrips);
  if (batch == 0 || std::ssize(lengths) != batch || *std::ranges::min_element(lengths) < 0)
    fail("the lengths {} do not fit {} samples", lengths, batch);
  std::vector<Values> columns(node.body("body").outputs.size());
  for (int64_t sample = 0; sample < batch; ++sample) {
    Values own;
    for (size_t i = 1; i < node.inputs().size(); ++i) own.push_back(pick(node.input(i), 0, sample));
    const Values results = scan_once(node, own, lengths[sample]);
    for (size_t i = 0; i < results.size(); ++i) {
      const bool is_state =
          std::ssize(own) - node.integer("num_scan_inputs") > static_cast<int64_t>(i);
      columns[i].push_back(
          is_state ? results[i]
                   : pad_axis(results[i], 0, 0, own.back().size(0) - results[i].size(0)));
    }
  }
  Values outputs;
  for (const Values& column : columns) outputs.push_back(stack(column, 0));
  return outputs;
}

}  // namespace

void add_control_flow(Registry& registry) {
  registry.add("If", "sd", branch);
  registry.add("Scan", "d", [](Node& node) {
    return node.opset() < 9 ? scan_each_sample(node) : scan_once(node, node.all_inputs());
  });
  registry.add("Loop", "ssd", loop);
}

}  // namespace onnxgrad::onnx
