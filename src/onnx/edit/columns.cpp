// The encoded row has the standardised numbers, then the categories, and then the dates' waves.
#include "onnx/edit/columns.hpp"

#include <numbers>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/scaling.hpp"
#include "onnx/parameters/parameter_rules.hpp"

namespace onnxgrad::onnx {
namespace {

const std::string kColumnPrefix = "onnxgrad.columns.", kFilled = kColumnPrefix + "filled",
                  kEncoded = kColumnPrefix + "encoded";

const NodeProto* maker_of(const GraphProto& graph, const std::string& name) {
  const auto found = std::ranges::find_if(
      graph.nodes, [&](const NodeProto& node) { return contains(node.outputs, name); });
  return found != graph.nodes.end() ? &*found : nullptr;
}

/// Appends the nodes. Each method returns the name of its result.
class ColumnNodes {
 public:
  ColumnNodes(ModelProto& model, DType dtype) : model_(model), dtype_(dtype) {}

  std::string fill(const std::string& x, const ColumnEncodings& columns) {
    std::vector<double> fills;
    for (const ColumnEncoding& each : columns)
      fills.push_back(each.categories.empty() ? each.mean : -1);
    return append_node(model_, "Where", {node("IsNaN", {x}), constant(fills), x}, kFilled);
  }

  /// Also returns the encoded width.
  int64_t expand(const std::string& x, const ColumnEncodings& columns) {
    struct Part {
      std::vector<double> sources, first, second;
      void add(size_t source, double a, double b) {
        sources.push_back(static_cast<double>(source));
        first.push_back(a);
        second.push_back(b);
      }
    } numbers, categories, waves;
    for (size_t i = 0; i < columns.size(); ++i) {
      const ColumnEncoding& own = columns[i];
      if (own.categories.empty()) numbers.add(i, own.mean, own.deviation);
      for (size_t position = 0; position < own.categories.size(); ++position)
        categories.add(i, static_cast<double>(position), 1);
      for (const double period : own.periods) {
        for (const double phase : {0.0, std::numbers::pi / 2}) waves.add(i, period, phase);
      }
    }
    const auto picked = [&](const Part& part) {
      return node("Gather", {x, constant(part.sources, DType::Int64)}, {{"axis", int64_t{1}}});
    };
    const auto distance = [&](const Part& part) {
      return node("Sub", {picked(part), constant(part.first)});
    };
    std::vector<std::string> parts;
    if (!numbers.sources.empty())
      parts.push_back(node("Div", {distance(numbers), constant(numbers.second)}));
    if (!categories.sources.empty()) {
      // max(1 - |position - own|, 0) is 1 for its own category, and needs no comparison of floats.
      const std::string apart = node("Abs", {distance(categories)});
      parts.push_back(node("Relu", {node("Sub", {constant({1}), apart})}));
    }
    if (!waves.sources.empty()) {
      // Whole periods are taken off first, which is exact, so that the angle keeps its digits.
      const std::string days = picked(waves), period = constant(waves.first);
      const std::string whole = node("Mul", {node("Floor", {node("Div", {days, period})}), period});
      const std::string turns = node("Div", {node("Sub", {days, whole}), period});
      const std::string angle = node("Mul", {turns, constant({2 * std::numbers::pi})});
      parts.push_back(node("Sin", {node("Add", {angle, constant(waves.second)})}));
    }
    append_node(model_, "Concat", parts, kEncoded, {{"axis", int64_t{1}}});
    return std::ssize(numbers.sources) + std::ssize(categories.sources) + std::ssize(waves.sources);
  }

  std::vector<std::string> constants;

 private:
  std::string node(std::string_view type, std::vector<std::string> inputs,
                   const NodeAttributes& attributes = {}) {
    return append_node(model_, type, std::move(inputs),
                       fmt::format("{}{}_{}", kColumnPrefix, type, count_++), attributes);
  }

  std::string constant(const std::vector<double>& values, DType dtype = DType::Undefined) {
    const std::string name = fmt::format("{}constant_{}", kColumnPrefix, count_++);
    model_.graph.initializers.push_back(
        make_tensor(name, Tensor::from({std::ssize(values)}, values)
                              .astype(dtype != DType::Undefined ? dtype : dtype_)));
    return constants.emplace_back(name);
  }

  ModelProto& model_;
  DType dtype_;
  int count_ = 0;
};

/// The new weight keeps the old one's name, so that patterns which named that still match.
void fit_layer(GraphProto& graph, Weights& weights, const NodeProto& layer, int64_t width,
               uint64_t key) {
  const Weight old = *weights.find(layer.inputs[1]);
  Shape shape = old.storage().shape();
  if (std::exchange(shape[integer_of(layer, "transB") != 0 ? 1 : 0], width) == width) return;
  const auto fresh = make_tensor(old.name, random_weight({old.proto->dtype, shape}, width, key));
  std::ranges::replace(graph.initializers, old.proto, fresh);
  weights.erase(old.name);
  weights.insert(fresh, old.kind, layer);
}

}  // namespace

bool can_fit_first_layer(const GraphProto& graph, const Weights& weights,
                         const std::string& input) {
  const FirstLayers layers = layers_reading(graph, input);
  const Wiring wiring(graph);
  return !layers.nodes.empty() && layers.are_direct && !scaling_of(graph, Scaling::Input) &&
         after_filling(graph, input) == input &&
         std::ranges::all_of(layers.nodes, [&](const NodeProto* layer) {
           const Weight* weight =
               layer->inputs.size() > 1 ? weights.find(layer->inputs[1]) : nullptr;
           return weight != nullptr && weight->storage().rank() == 2 &&
                  wiring.readers(weight->name) == 1 &&
                  contains(graph.initializers, weight->proto) && integer_of(*layer, "transA") == 0;
         });
}

bool need_expanding(const ColumnEncodings& columns, const ValueInfo& input) {
  const auto* width = input.shape && input.shape->size() == 2
                          ? std::get_if<int64_t>(&input.shape->back())
                          : nullptr;
  return !std::ranges::all_of(columns, &ColumnEncoding::is_number) ||
         (width != nullptr && *width != std::ssize(columns));
}

int64_t encode_columns(ModelProto& model, Weights& weights, const std::string& input,
                       const ColumnEncodings& columns, uint64_t seed) {
  GraphProto& graph = model.graph;
  const auto found = std::ranges::find(graph.inputs, input, &ValueInfo::name);
  if (columns.empty() || found == graph.inputs.end() || !is_float(found->dtype) || !found->shape ||
      found->shape->size() != 2 || maker_of(graph, kFilled) != nullptr ||
      maker_of(graph, kEncoded) != nullptr)
    return 0;
  const DType dtype = found->dtype;
  const bool expands = need_expanding(columns, *found);
  // IsNaN and Where came with opset 9.
  const bool fills = (expands || std::ranges::any_of(columns, &ColumnEncoding::has_gaps)) &&
                     (!model.opsets.contains("") || model.opsets.at("") >= 9);
  if (!expands && !fills) return 0;
  if (expands && !can_fit_first_layer(graph, weights, input))
    fail("its first layer cannot be fitted to the table's columns");
  std::vector<NodeProto> layers;
  for (const NodeProto* layer : layers_reading(graph, input).nodes) layers.push_back(*layer);
  for (NodeProto& node : graph.nodes)
    std::ranges::replace(node.inputs, input, expands ? kEncoded : kFilled);
  ColumnNodes nodes(model, dtype);
  const std::string filled = fills ? nodes.fill(input, columns) : input;
  const int64_t width = expands ? nodes.expand(filled, columns) : 0;
  sort_nodes(graph);
  store_decision(model, kFixedKey, nodes.constants);
  if (expands) {
    std::set<std::string> stale;  // Declarations of the old width.
    for (uint64_t index = 0; const NodeProto& layer : layers) {
      fit_layer(graph, weights, layer, width, random_bits(seed, index++));
      stale.insert(layer.inputs[1]);
      for (std::string name = layer.inputs[0]; name != input && name != kEncoded;
           name = maker_of(graph, name)->inputs[0])
        stale.insert(name);
    }
    drop_unused(graph, {}, stale);
    redeclare(graph, [&](ValueInfo& info) {
      if (info.name == input) info.shape->back() = std::ssize(columns);
      return info.name == input;
    });
  }
  set_opsets(model, Opsets(model.opsets));
  return width;
}

std::string after_filling(const GraphProto& graph, const std::string& input) {
  return before_filling(graph, kFilled) == input ? kFilled : input;
}

std::string before_filling(const GraphProto& graph, const std::string& value) {
  const NodeProto* node = value == kFilled ? maker_of(graph, kFilled) : nullptr;
  return node != nullptr && node->inputs.size() == 3 ? node->inputs[2] : value;
}

}  // namespace onnxgrad::onnx
