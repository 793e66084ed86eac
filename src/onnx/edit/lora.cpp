// A saved model's adapters are found again by the ".lora_" suffixes in their value names.
#include "onnx/edit/lora.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

double gemm_alpha(const NodeProto& node) {
  const Attribute* alpha = node.is("Gemm") ? node.find("alpha") : nullptr;
  return alpha != nullptr && !alpha->floats.empty() ? alpha->floats[0] : 1;
}

double alpha_of(const Tensor& scale, int64_t rank, const NodeProto& node) {
  return gemm_alpha(node) == 0 ? 1 : scale.item() * static_cast<double>(rank) / gemm_alpha(node);
}

/// Adds the branch beside the layer. For a convolution, A is a convolution with the layer's window
/// and `rank` filters in each group, and B is a 1x1 convolution.
Adapter add_branch(ModelProto& model, Weights& weights, Wiring& wiring, const Layer& layer,
                   const AdapterOptions& options, uint64_t key) {
  const auto name = [&](const char* suffix) {
    return wiring.new_name(layer.names[0] + ".lora_" + suffix);
  };
  Adapter adapter{name("base"),  layer.result, name("A"),    name("B"),
                  name("scale"), {},           options.rank, options.alpha};
  const bool convolves = layer.convolves();
  const auto& [dtype, shape] = layer.weight;
  Shape down{shape[0], options.rank}, up{options.rank, shape[1]};
  if (convolves) {
    (down = shape)[0] = options.rank * layer.groups;
    up = {shape[0], options.rank};
    up.resize(shape.size(), 1);
  }
  GraphProto& graph = model.graph;
  const auto add_tensor = [&](const std::string& own, const Tensor& value) {
    return graph.initializers.emplace_back(make_tensor(own, value));
  };
  const int64_t fan_in = convolves ? element_count(std::span(shape).subspan(1)) : shape[0];
  weights.insert(add_tensor(adapter.down, random_weight({dtype, down}, fan_in, key)),
                 Weight::Adapter, layer.node);
  weights.insert(add_tensor(adapter.up, Tensor::zeros(dtype, up)), Weight::Adapter, layer.node);
  const auto scale =
      add_tensor(adapter.scale, Tensor::scalar(dtype, gemm_alpha(layer.node) * options.alpha /
                                                          static_cast<double>(options.rank)));
  adapter.alpha = alpha_of(scale->tensor, options.rank, layer.node);

  for (NodeProto& node : graph.nodes)
    std::ranges::replace(node.outputs, adapter.result, adapter.base);
  const auto add_node = [&](const char* type, std::vector<std::string> inputs,
                            const std::string& output, const NodeAttributes& attributes = {}) {
    NodeProto& node =
        graph.nodes.emplace_back(make_node(type, std::move(inputs), {output}, attributes));
    node.opset = model.opsets.at("");
    set_text(node.rest, field::Node::Name,
             node.name = adapter.down + "/" + std::to_string(adapter.made.size()));
    return adapter.made.emplace_back(output);
  };
  std::string x = layer.input;
  if (integer_of(layer.node, "transA") != 0) x = add_node("Transpose", {x}, name("input"));
  x = add_node(convolves ? "Conv" : "MatMul", {x, adapter.down}, name("down"));
  if (convolves) graph.nodes.back().attributes = layer.node.attributes;
  x = add_node("Mul", {x, adapter.scale}, name("scaled"));
  x = convolves ? add_node("Conv", {x, adapter.up}, name("up"), {{"group", layer.groups}})
                : add_node("MatMul", {x, adapter.up}, name("up"));
  add_node("Add", {adapter.base, x}, adapter.result);
  return adapter;
}

/// Renames what nodes read, in subgraphs too.
void redirect(GraphProto& graph, const std::string& from, const std::string& to) {
  for (NodeProto& node : graph.nodes) {
    std::ranges::replace(node.inputs, from, to);
    for (Attribute& attribute : node.attributes) {
      if (!attribute.graph) continue;
      attribute.graph = std::make_shared<GraphProto>(*attribute.graph);  // Copies may share it.
      redirect(*attribute.graph, from, to);
    }
  }
}

/// Moves an initializer of a subgraph to the main graph.
void hoist(GraphProto& graph, const std::shared_ptr<TensorProto>& tensor) {
  if (contains(graph.initializers, tensor)) return;
  each_node(graph, [&](const NodeProto& node) {
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) std::erase(attribute.graph->initializers, tensor);
    }
  });
  graph.initializers.push_back(tensor);
}

/// Adapts the weight itself: all readers of W read W + (scale * A) B instead.
Adapter add_to_weight(ModelProto& model, Weights& weights, Wiring& wiring, const Layer& layer,
                      const AdapterOptions& options, uint64_t key) {
  const auto name = [&](const char* suffix) {
    return wiring.new_name(layer.result + ".lora_" + suffix);
  };
  Adapter adapter{layer.result, name("sum"),  name("A"), name("B"), name("scale"),
                  {},           options.rank, 0,         true};
  const auto& [dtype, shape] = layer.weight;
  GraphProto& graph = model.graph;
  const auto add_tensor = [&](const std::string& own, const Tensor& value) {
    return graph.initializers.emplace_back(make_tensor(own, value));
  };
  weights.insert(
      add_tensor(adapter.down, random_weight({dtype, {shape[0], options.rank}}, shape[0], key)),
      Weight::Adapter, layer.node);
  weights.insert(add_tensor(adapter.up, Tensor::zeros(dtype, {options.rank, shape[1]})),
                 Weight::Adapter, layer.node);
  const auto rank = static_cast<double>(options.rank);
  adapter.alpha =
      rank * add_tensor(adapter.scale, Tensor::scalar(dtype, options.alpha / rank))->tensor.item();
  redirect(graph, adapter.base, adapter.result);
  hoist(graph, weights.find(adapter.base)->proto);
  adapter.made = {name("scaled"), name("up"), adapter.result};
  append_node(model, "Mul", {adapter.down, adapter.scale}, adapter.made[0]);
  append_node(model, "MatMul", {adapter.made[0], adapter.up}, adapter.made[1]);
  append_node(model, "Add", {adapter.base, adapter.made[1]}, adapter.result);
  return adapter;
}

/// Removes the adapter's nodes and tensors from the graph, without changing any weight.
void take_out(GraphProto& graph, const Adapter& adapter) {
  std::erase_if(graph.initializers, [&](const auto& tensor) {
    return contains(std::array{adapter.down, adapter.up, adapter.scale}, tensor->name);
  });
  std::erase_if(graph.nodes, [&](const NodeProto& each) {
    return !each.outputs.empty() && contains(adapter.made, each.outputs[0]);
  });
  if (adapter.adapts_weight) return redirect(graph, adapter.result, adapter.base);
  for (NodeProto& each : graph.nodes)
    std::ranges::replace(each.outputs, adapter.base, adapter.result);
}

/// Whether the stored weight is the transpose of [inputs, outputs]. Returns nullopt if an adapter
/// cannot be merged into it, because it is shared or computed.
std::optional<bool> is_stored_transposed(const Wiring& wiring, const NodeProto& node) {
  if (!node.is("MatMul") && !node.is("Gemm") && !node.is("Conv")) return std::nullopt;
  bool transposed = integer_of(node, "transB") != 0;
  for (const std::string& name : wiring.ancestry(node.inputs[1])) {
    const NodeProto* maker = wiring.maker(name);
    if (wiring.readers(name) > 1) return std::nullopt;
    if (maker == nullptr || maker->is("Constant") || maker->is("Identity") || maker->is("Cast"))
      continue;
    if (!maker->is("Transpose") || node.is("Conv")) return std::nullopt;
    transposed = transposed != (integer_of(*maker, "perm", 1) == 1);
  }
  return transposed;
}

/// Null unless `name` is an initializer or a Constant's tensor.
std::shared_ptr<TensorProto>* stored_tensor(GraphProto& graph, const std::string& name) {
  for (auto& tensor : graph.initializers) {
    if (tensor->name == name) return &tensor;
  }
  for (NodeProto& node : graph.nodes) {
    if (node.is("Constant") && contains(node.outputs, name) && node.attributes.size() == 1 &&
        node.attributes[0].tensor)
      return &node.attributes[0].tensor;
  }
  return nullptr;
}

/// Computes W + scale * A B, in the shape of the stored weight.
Tensor merged(const Tensor& weight, const Tensor& down, const Tensor& up, double scale,
              const NodeProto& node, bool transposed, const ir::Evaluator& evaluator) {
  ir::Graph graph(evaluator);
  const ir::Value base = ir::widen(graph.constant(weight));
  const auto factor = [&](const Tensor& tensor) {
    const ir::Value x = ir::cast(graph.constant(tensor), base.dtype());
    return node.is("Conv")
               ? ir::split_axis(ir::join_axes(x, 1, x.rank() - 1), 0, integer_of(node, "group", 1))
               : x;
  };
  const ir::Value change =
      node.is("Conv") ? ir::matmul(factor(up), factor(down)) : ir::matmul(factor(down), factor(up));
  return graph.known(
      base + scale * ir::reshape(transposed ? ir::transpose_matrix(change) : change, base.shape()));
}

/// The same in the file's type, whenever it is read. So an export holds one merged weight at a
/// time.
Tensor merged_on_demand(const TensorProto& stored, const Tensor& down, const Tensor& up,
                        double scale, const NodeProto& node, bool transposed,
                        const ir::Evaluator& evaluator) {
  const auto fill = [=, weight = stored.tensor](const Tensor& target) {
    const std::shared_ptr<Pageable> pageable = Pageable::of(weight);
    const Pin pin = pageable ? Pin(pageable) : Pin();
    // A matrix is merged a few rows at a time, since each operation makes a copy of its size.
    constexpr int64_t kElementsAtOnce = 1 << 19;
    const int64_t rows = weight.shape()[0];
    const bool is_whole = node.is("Conv") || weight.rank() != 2;
    const int64_t step = is_whole ? rows : ceil_div(kElementsAtOnce, weight.shape()[1]);
    for (int64_t first = 0; first < rows; first += step) {
      const auto part = [&](const Tensor& whole, int axis) {
        if (is_whole) return whole;
        Shape shape = whole.shape();
        shape[axis] = std::min(step, rows - first);
        return whole.view(shape, whole.strides(), first * whole.strides()[axis]);
      };
      const Tensor sum = merged(part(weight, 0).clone(), transposed ? down : part(down, 0),
                                transposed ? part(up, 1) : up, scale, node, transposed, evaluator);
      part(target, 0).copy_from(saturated(sum, target.dtype()));
    }
  };
  const Shape& shape = stored.tensor.shape();
  return on_demand(stored.dtype, shape, row_major(shape), fill);
}

}  // namespace

std::vector<Adapter> find_adapters(const GraphProto& graph, Weights& weights) {
  const auto is_sum = [](const NodeProto& node) {
    return node.is("Add") && node.inputs.size() == 2 && node.outputs.size() == 1 &&
           (node.inputs[0].find(".lora_base") != std::string::npos ||
            node.outputs[0].find(".lora_sum") != std::string::npos);
  };
  if (std::ranges::none_of(graph.nodes, is_sum)) return {};
  const Wiring wiring(graph);
  std::vector<Adapter> adapters;
  for (const NodeProto& sum : graph.nodes) {
    if (!is_sum(sum)) continue;
    std::vector<const NodeProto*> chain;  // Up, scale and down.
    for (const NodeProto* node = wiring.maker(sum.inputs[1]);
         node != nullptr && node->inputs.size() == 2 && chain.size() < 3;
         node = wiring.maker(node->inputs[0]))
      chain.push_back(node);
    const bool adapts_weight = weights.find(sum.inputs[0]) != nullptr;
    const NodeProto* base = adapts_weight ? &sum : wiring.maker(sum.inputs[0]);
    if (chain.size() != (adapts_weight ? 2 : 3) || base == nullptr || base->inputs.size() < 2)
      continue;
    const Weight *up = weights.find(chain[0]->inputs[1]),
                 *down = weights.find(chain.back()->inputs[adapts_weight ? 0 : 1]);
    const auto scale =
        std::ranges::find(graph.initializers, chain[1]->inputs[1], &TensorProto::name);
    if (up == nullptr || down == nullptr || up->storage().rank() < 2 ||
        scale == graph.initializers.end() || !is_float((*scale)->dtype) ||
        (*scale)->tensor.rank() != 0)
      continue;
    const int64_t rank = up->storage().shape()[chain[0]->is("Conv") ? 1 : 0];
    Adapter& adapter = adapters.emplace_back(
        Adapter{sum.inputs[0], sum.outputs[0], down->name, up->name, (*scale)->name, sum.outputs,
                rank, alpha_of((*scale)->tensor, rank, *base), adapts_weight});
    for (const NodeProto* node : chain) adapter.made.push_back(node->outputs[0]);
    if (integer_of(*base, "transA") != 0) adapter.made.push_back(chain[2]->inputs[0]);
    for (const std::string& name : {adapter.down, adapter.up}) weights.mark_as_adapter(name);
  }
  return adapters;
}

void add_adapters(ModelProto& model, Weights& weights, std::vector<Adapter>& adapters,
                  const std::vector<Layer>& layers, const AdapterOptions& options) {
  for (const Adapter& adapter : adapters) {
    if (adapter.rank != options.rank || std::abs(adapter.alpha / options.alpha - 1) > 0.01)
      fail("it already has adapters, of rank {} and alpha {:.3g}, so LoRA needs the same",
           adapter.rank, adapter.alpha);
  }
  Opsets opsets = model.opsets;
  opsets.emplace("", kDefaultOpset);
  set_opsets(model, opsets);
  Wiring wiring(model.graph);
  for (const Layer& layer : layers) {
    if (std::ranges::count(adapters, layer.result, &Adapter::base) != 0) continue;
    adapters.push_back((layer.adapts_weight ? add_to_weight : add_branch)(
        model, weights, wiring, layer, options,
        random_bits(options.seed ^ 0x10BA, adapters.size())));
  }
  sort_nodes(model.graph);
}

void remove_adapter(ModelProto& model, Weights& weights, const Adapter& adapter) {
  take_out(model.graph, adapter);
  for (const std::string& name : {adapter.down, adapter.up}) weights.erase(name);
}

ModelProto merge_adapters(const ModelProto& model, const Weights& weights,
                          const std::vector<Adapter>& adapters, const ir::Evaluator& evaluator) {
  ModelProto copy = model;
  GraphProto& graph = copy.graph;
  const Wiring wiring(model.graph);
  for (const Adapter& adapter : adapters) {
    const NodeProto& node = *wiring.maker(adapter.adapts_weight ? adapter.result : adapter.base);
    const std::optional<bool> transposed =
        adapter.adapts_weight ? false : is_stored_transposed(wiring, node);
    std::shared_ptr<TensorProto>* stored =
        transposed ? stored_tensor(
                         graph, wiring.ancestry(node.inputs[adapter.adapts_weight ? 0 : 1]).back())
                   : nullptr;
    if (stored == nullptr || !is_float((*stored)->dtype) || is_compact((*stored)->dtype)) continue;
    const std::shared_ptr<TensorProto> old = *stored;
    *stored =
        share_tensor(old->name, merged_on_demand(*old, weights.find(adapter.down)->storage(),
                                                 weights.find(adapter.up)->storage(),
                                                 adapter.alpha / static_cast<double>(adapter.rank),
                                                 node, transposed.value_or(false), evaluator));
    (*stored)->external = old->external;
    take_out(graph, adapter);
  }
  return copy;
}

}  // namespace onnxgrad::onnx
