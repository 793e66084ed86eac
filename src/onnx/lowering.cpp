// Scopes, and the walk over nodes.
#include "onnx/lowering.hpp"

#include "onnx/node.hpp"

namespace onnxgrad::onnx {

Lowering::Lowering(const ModelProto& model, const Weights& weights, ir::Graph& graph,
                   LoweringOptions options)
    : model_(model), weights_(weights), graph_(graph), options_(std::move(options)) {
  enter(model.graph);
}

void Lowering::enter(const GraphProto& graph) {
  Scope& scope = scopes_.emplace_back();
  for (const auto& tensor : graph.initializers) scope.initializers[tensor->name] = tensor.get();
}

void Lowering::lower(const NamedValues& inputs, std::span<const Tensor> samples,
                     const std::vector<std::string>& outputs) {
  plan_rebatching(inputs, samples, outputs);
  for (const auto& [name, given] : inputs) {
    // The scope's keys must outlive it, as the file's own names do.
    const auto declared = std::ranges::find(model_.graph.inputs, name, &ValueInfo::name);
    scopes_[0].values[declared->name] = given;
  }
  lower_nodes(model_.graph, {outputs.begin(), outputs.end()});
}

void Lowering::plan_rebatching(const NamedValues& inputs, std::span<const Tensor> samples,
                               const std::vector<std::string>& outputs) {
  ir::Graph graph(graph_.evaluator());
  NamedValues declared_inputs;
  Rebatching plan;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto declared = std::ranges::find(model_.graph.inputs, inputs[i].first, &ValueInfo::name);
    declared_inputs.emplace_back(declared->name,
                                 graph.input(plan.as_declared(*declared, samples[i])));
  }
  if (!plan.is_needed()) return;
  LoweringOptions options{Mode::Inference, ir::scalar(graph, DType::Int64, 0), nullptr};
  Lowering reference(model_, weights_, graph, options);
  for (const auto& [name, given] : declared_inputs) reference.scopes_[0].values[name] = given;
  reference.lower_nodes(model_.graph, {outputs.begin(), outputs.end()});
  for (const auto& [name, lowered] : reference.scopes_[0].values)
    plan.record(name, lowered.shape());
  rebatching_ = std::move(plan);
}

void Lowering::lower_nodes(const GraphProto& graph, Names wanted) {
  for (const NodeProto* node : nodes_needed(graph, wanted)) lower_node(*node);
}

void Lowering::lower_node(const NodeProto& proto) {
  const auto outer = std::exchange(graph_.origin, std::make_shared<std::string>(proto.label()));
  within(proto.label(), [&] {
    const Operator* entry = registry().find(proto);
    if (entry == nullptr) fail("this operator is not supported");
    Node node(proto, *this);
    const auto lower = [&] {
      const ir::Values results = entry->lower(node);
      node.refuse_unread_attributes();
      return results;
    };
    const bool rebatched = rebatching_ && scopes_.size() == 1;
    const ir::Values results =
        rebatched ? rebatching_->checked(proto, node.inputs(), lower) : lower();
    for (size_t i = 0; i < proto.outputs.size(); ++i) {
      if (proto.outputs[i].empty()) continue;
      if (i >= results.size() || !results[i]) fail("output {} is not supported", i);
      scopes_.back().values[proto.outputs[i]] = results[i];
    }
  });
  graph_.origin = outer;
}

ir::Values Lowering::lower_subgraph(const GraphProto& graph, const ir::Values& arguments) {
  if (arguments.size() != graph.inputs.size()) {
    fail("its subgraph has {} inputs, but is given {}", graph.inputs.size(), arguments.size());
  }
  enter(graph);
  for (size_t i = 0; i < arguments.size(); ++i) {
    scopes_.back().values[graph.inputs[i].name] = arguments[i];
  }
  Names wanted;
  for (const ValueInfo& output : graph.outputs) wanted.insert(output.name);
  lower_nodes(graph, wanted);
  ir::Values results;
  for (const ValueInfo& output : graph.outputs) results.push_back(value(output.name));
  scopes_.pop_back();
  return results;
}

ir::Value Lowering::value(const std::string& name) {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto found = scope->values.find(name); found != scope->values.end()) {
      return found->second;
    }
    if (const auto found = scope->initializers.find(name); found != scope->initializers.end()) {
      return scope->values[found->first] = value_of(*found->second);
    }
  }
  fail("nothing in the graph makes \"{}\"", name);
}

ir::Value Lowering::value_of(const TensorProto& tensor) {
  if (tensor.dtype == DType::Undefined) {
    fail("the element type of \"{}\", number {}, is not supported", tensor.name,
         tensor.type_number);
  }
  const Weight* weight = weights_.find(tensor);
  return weight != nullptr ? ir::cast(state_of(*weight), tensor.dtype)
                           : graph_.constant(tensor.tensor);
}

ir::Value Lowering::state_of(const Weight& weight) {
  ir::Value& state = states_[weight.proto.get()];
  if (!state) state = graph_.state(weight.storage());
  return state;
}

void Lowering::assign_statistics() {
  for (const auto& [name, updated] : statistics_) {
    graph_.assign(state_of(*weights_.find(name)), updated);
  }
}

}  // namespace onnxgrad::onnx
