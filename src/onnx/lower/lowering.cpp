// Name lookup through nested scopes, one for each subgraph, and the walk over the nodes.
#include "onnx/lower/lowering.hpp"

#include "onnx/io/int4_packing.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/node.hpp"
#include "onnx/parameters/constant_kinds.hpp"
#include "passes/pipeline.hpp"
#include "passes/slice_pushdown.hpp"

namespace onnxgrad::onnx {

Lowering::Lowering(const ModelProto& model, const Weights& weights, ir::Graph& graph,
                   LoweringOptions options)
    : model_(model), weights_(weights), graph_(graph), options_(std::move(options)) {
  enter(model.graph);
  if (options_.mode == Mode::Inference) expected_masks_ = expected_masks(model.graph);
}

std::optional<int64_t> Lowering::padding_row(const std::string& table) const {
  const Weight* weight = weights_.find(table);
  if (options_.mode != Mode::Training || weight == nullptr || !weight->padding_row)
    return std::nullopt;
  // A checkpoint, or the caller, may have given it other values since it was loaded.
  return only_zero_row(weight->storage()) == weight->padding_row ? weight->padding_row
                                                                 : std::nullopt;
}

double Lowering::momentum_for(double written) const {
  if (!adjusts_batch_norms()) return written;
  // Old exporters write 1 for a norm in inference mode, under which the statistics would never
  // move.
  return std::min(written < 1 ? written : 0.9F, options_.max_momentum);
}

void Lowering::enter(const GraphProto& graph) {
  Scope& scope = scopes_.emplace_back();
  for (const auto& tensor : graph.initializers) scope.initializers[tensor->name] = tensor.get();
}

void Lowering::lower(const NamedValues& inputs, std::span<const Tensor> samples,
                     const std::vector<std::string>& outputs) {
  plan_rebatching(inputs, samples, outputs);
  bind(inputs);
  if (options_.watch) {
    for (const auto& [name, each] : inputs) {
      graph_.set_origin(fmt::format("input \"{}\"", name));
      options_.watch(each);
    }
    for (const Weight& weight : weights_.all()) {
      graph_.set_origin(fmt::format("weight \"{}\"", weight.name));
      if (weights_.find(weight.name) == &weight) options_.watch(state_of(weight));
    }
  }
  lower_nodes(model_.graph, {outputs.begin(), outputs.end()});
  std::vector<ir::Value*> results;
  for (const std::string& name : outputs) {
    const auto found = scopes_[0].values.find(name);
    if (found != scopes_[0].values.end() && found->second) results.push_back(&found->second);
  }
  for (auto& [name, updated] : statistics_) results.push_back(&updated);
  const auto after = [&](std::string_view pass) {
    ir::Values roots;
    for (const ir::Value* result : results) roots.push_back(*result);
    ir::after_pass(graph_, pass, roots);
  };
  after("lower");
  if (ir::is_skipped(graph_, "slice-pushdown")) return;
  ir::push_slices_down(results);
  after("slice-pushdown");
}

void Lowering::bind(const NamedValues& inputs) {
  for (const ValueInfo& declared : model_.graph.inputs) {
    ir::Values given;
    for (const auto& [name, each] : inputs) {
      if (name == declared.name) given.push_back(each);
    }
    if (given.empty() && !declared.is_optional && !declared.is_sequence) continue;
    scopes_[0].values[declared.name] = given.empty() && declared.is_optional ? ir::nothing(graph_)
                                       : declared.is_sequence ? ir::list(graph_, given)
                                                              : given[0];
  }
}

void Lowering::plan_rebatching(const NamedValues& inputs, std::span<const Tensor> samples,
                               const std::vector<std::string>& outputs) {
  ir::Graph graph(graph_.evaluator());
  NamedValues declared_inputs;
  Rebatching plan;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto declared = std::ranges::find(model_.graph.inputs, inputs[i].first, &ValueInfo::name);
    declared_inputs.emplace_back(
        declared->name,
        graph.input(declared->is_sequence ? samples[i] : plan.as_declared(*declared, samples[i])));
  }
  if (!plan.is_needed()) return;
  LoweringOptions options{Mode::Inference, ir::scalar(graph, DType::Int64, 0), nullptr};
  Lowering reference(model_, weights_, graph, options);
  reference.bind(declared_inputs);
  reference.lower_nodes(model_.graph, {outputs.begin(), outputs.end()});
  for (const auto& [name, lowered] : reference.scopes_[0].values)
    plan.record(name, lowered.shape());
  rebatching_ = std::move(plan);
}

void Lowering::lower_nodes(const GraphProto& graph, Names wanted) {
  for (const NodeProto* node : nodes_needed(graph, wanted)) {
    const auto mask = expected_masks_.find(node->outputs[0]);
    if (mask == expected_masks_.end() || scopes_.size() > 1) {
      lower_node(*node);
    } else {
      for (const NodeProto& each : mask->second) lower_node(each);
    }
  }
}

void Lowering::lower_node(const NodeProto& proto) {
  const auto outer = std::exchange(graph_.origin, std::make_shared<std::string>(proto.label()));
  within(proto.label(), [&] {
    ir::Values inputs;
    for (const std::string& name : proto.inputs)
      inputs.push_back(name.empty() ? ir::Value() : value(name));
    const auto lower = [&] { return apply(proto, inputs); };
    const bool rebatched = rebatching_ && scopes_.size() == 1;
    const ir::Values results = rebatched ? rebatching_->checked(proto, inputs, lower) : lower();
    for (size_t i = 0; i < proto.outputs.size(); ++i) {
      if (proto.outputs[i].empty()) continue;
      scopes_.back().values[proto.outputs[i]] = results[i];
      if (const auto given = replaced_.find(proto.outputs[i]); given != replaced_.end()) {
        if (given->second.type() != results[i].type())
          fail("internal error: the features that were kept for it do not fit");
        scopes_.back().values[proto.outputs[i]] = given->second;
      }
      if (options_.watch && replaced_.empty() && !graph_.is_fixed(results[i]))
        options_.watch(results[i]);
    }
  });
  graph_.origin = outer;
}

ir::Values Lowering::apply(const NodeProto& proto, const ir::Values& inputs) {
  const std::shared_ptr<const Operator> entry = registry().find(proto);
  if (entry == nullptr) fail("this operator is not supported");
  if (proto.opset < 1) fail("the file imports no opset for its domain");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    if (is_compact(inputs[i].dtype()) && !entry->takes_compact)
      fail("input {} is {}, which is not supported here: cast it first", i, inputs[i].dtype());
    if (ir::is_list(inputs[i]) && !entry->takes_lists)
      fail("input {} must be a tensor, but is a sequence or an empty optional", i);
  }
  Node node(proto, inputs, *this);
  ir::Values results = entry->lower(node);
  node.refuse_unread_attributes();
  for (size_t i = 0; i < proto.outputs.size(); ++i) {
    if (!proto.outputs[i].empty() && (i >= results.size() || !results[i]))
      fail("output {} is not supported", i);
  }
  return results;
}

ir::Values Lowering::lower_inner(NodeProto& proto, const ir::Values& inputs) {
  const auto imported = model_.opsets.find(proto.domain);
  proto.opset = imported != model_.opsets.end() ? imported->second
                : proto.is_standard()           ? kDefaultOpset
                                                : kAnyVersion;
  if (definitions_entered_ == kDeepestDefinition) fail("its definition calls itself without end");
  ++definitions_entered_;
  const std::unique_ptr<int, void (*)(int*)> leave(&definitions_entered_,
                                                   [](int* count) { --*count; });
  return within(proto.op_type, [&] { return apply(proto, inputs); });
}

ir::Value Lowering::tracked(ir::Value x, const std::string& name) const {
  return options_.proxies ? ir::proxy(x, name) : x;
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

ir::Value Lowering::lower_again(const std::string& result, const NamedValues& given) {
  if (scopes_.size() > 1) fail("it is not supported in a subgraph");
  scopes_.emplace_back();
  for (const auto& [name, each] : given) scopes_.back().values[name] = each;
  Names wanted{result};
  std::vector<const NodeProto*> needed;
  for (auto node = model_.graph.nodes.rbegin(); node != model_.graph.nodes.rend(); ++node) {
    const auto is_wanted = [&](const std::string& name) {
      return wanted.contains(name) && !scopes_.back().values.contains(name);
    };
    if (std::ranges::none_of(node->outputs, is_wanted)) continue;
    needed.push_back(&*node);
    for (const std::string_view name : names_read(*node)) wanted.insert(name);
  }
  for (auto node = needed.rbegin(); node != needed.rend(); ++node) {
    lower_node(**node);
    for (const auto& [name, each] : given) scopes_.back().values[name] = each;
  }
  const ir::Value found = value(result);
  scopes_.pop_back();
  return found;
}

ir::Value Lowering::value(const std::string& name) {
  const ir::Value found = find(name);
  return options_.proxies && contains(*options_.proxies, name) ? ir::proxy(found, name) : found;
}

ir::Value Lowering::find(const std::string& name) {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto found = scope->values.find(name); found != scope->values.end()) {
      return found->second;
    }
    if (const auto found = scope->initializers.find(name); found != scope->initializers.end()) {
      return scope->values[found->first] = value_of(*found->second);
    }
  }
  if (const auto element = element_named(model_.graph, name)) {
    const ir::Values all = ir::elements_of(find(element->first));
    if (element->second < all.size()) return all[element->second];
  }
  fail("nothing in the graph makes \"{}\"{}", name, did_you_mean(name, tensor_names(model_.graph)));
}

ir::Value Lowering::value_of(const TensorProto& tensor) {
  if (tensor.dtype == DType::Undefined) {
    fail("the element type of \"{}\", {}, is not supported", tensor.name,
         type_named(tensor.type_number));
  }
  const Weight* weight = weights_.find(tensor);
  if (weight == nullptr) return unpacked(graph_, tensor);
  return (is_float8(tensor.dtype) ? ir::saturating_cast : ir::cast)(state_of(*weight),
                                                                    tensor.dtype);
}

ir::Value Lowering::state_of(const Weight& weight) {
  if (weight.leader != nullptr) {
    const ir::Value shared = state_of(*weight.leader);
    return weight.is_transposed ? ir::transpose_matrix(shared) : shared;
  }
  ir::Value& state = states_[weight.proto.get()];
  if (!state) state = ir::widen(graph_.state(weight.storage()));
  return state;
}

std::vector<std::pair<ir::Value, ir::Value>> Lowering::statistic_updates() {
  std::vector<std::pair<ir::Value, ir::Value>> updates;
  for (const auto& [name, updated] : statistics_)
    updates.emplace_back(state_of(*weights_.find(name)), updated);
  return updates;
}

}  // namespace onnxgrad::onnx
