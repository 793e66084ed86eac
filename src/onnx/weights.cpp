// Telling parameters from the other constants of a file.
#include "onnx/weights.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/constant_kinds.hpp"
#include "onnx/fields.hpp"
#include "onnx/making.hpp"
#include "onnx/merged.hpp"
#include "onnx/modules.hpp"
#include "onnx/registry.hpp"
#include "onnx/structure.hpp"
#include "onnx/uses.hpp"

namespace onnxgrad::onnx {
namespace {

struct Candidate {
  std::string name;
  std::shared_ptr<TensorProto> proto;
  bool is_initializer;
};

void list_constants(const GraphProto& graph, std::vector<Candidate>& found) {
  for (const auto& tensor : graph.initializers) found.push_back({tensor->name, tensor, true});
  for (const NodeProto& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) list_constants(*attribute.graph, found);
      if (attribute.tensor && node.is("Constant") && node.outputs.size() == 1) {
        found.push_back({node.outputs[0], attribute.tensor, false});
      }
    }
  }
}

/// Detection models spell out batch norms that they keep frozen. Only their names tell.
bool is_in_frozen_norm(const std::string& name, const Uses& uses) {
  const auto variance = uses.find(name.substr(0, name.rfind('.') + 1) + "running_var");
  return variance != uses.end() && variance->second.has_gradient && !variance->second.as_statistic;
}

/// The newer exporter notes them. The older one keeps all parameters in initializers, unless it
/// knew of none, and has a name of its own for a Constant node.
std::set<std::string> constant_in_pytorch(const GraphProto& graph,
                                          const std::vector<Candidate>& candidates, Uses& uses) {
  std::set<std::string> names = noted_as_constant(graph);
  int64_t lead = 0;  // Of initializers in weights' places. A new head alone gives them none.
  for (const auto& [name, proto, is_initializer] : candidates) {
    if (is_float(proto->dtype) && uses[name].as_weight) lead += is_initializer ? 1 : -1;
  }
  for (const auto& [name, proto, is_initializer] : candidates) {
    if (lead > 0 && !is_initializer && name.find("/Constant_") != name.npos &&
        name.ends_with("_output_0"))
      names.insert(name);
  }
  return names;
}

/// PaddlePaddle's exporter keeps all tensors in Constant nodes, and parameters keep their names.
bool is_named_as_parameter(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return stem.ends_with(".w_") || stem.ends_with(".b_");
}

/// By the exporters of TensorFlow and PaddlePaddle, which give a scalar axes of size 1.
bool is_named_as_helper(std::string_view name) {
  return std::ranges::any_of(
      std::array{"const_fold_opt_", "helper.constant.", "auto.cast.", "pd_op.full."},
      [&](const char* part) { return name.find(part) != name.npos; });
}

/// Empty for a parameter.
std::string_view why_not_trained(const Candidate& candidate, const Use& use, bool is_noted) {
  const Tensor& tensor = candidate.proto->tensor;
  const bool is_stored = candidate.is_initializer || is_named_as_parameter(candidate.name);
  const bool is_vector = std::ranges::count(tensor.shape(), 1) + 1 >= tensor.rank();
  if (!use.is_read) return "unused";
  if (!use.has_gradient) return "no gradient reaches it";
  if (is_compact(tensor.dtype()) && !(is_float8(tensor.dtype()) && use.as_weight))
    return "quantized";
  if (!use.as_affine && is_position_table(tensor)) return "a table of positions or frequencies";
  const bool stands_in = use.as_placeholder ? is_made_up(candidate.name) || !is_stored
                                            : use.as_canvas && candidate.name.starts_with("const_");
  if (stands_in && is_uniform(tensor)) return "the exporter's placeholder";
  if (is_noted) return "no parameter in PyTorch";
  if (use.as_weight && is_fourier_basis(tensor)) return "the basis of a Fourier transform";
  if (use.as_weight && is_filter_bank(tensor)) return "a bank of triangular filters";
  if (use.weighs_shares && is_count(tensor)) return "the values of a softmax's bins";
  if (use.as_weight) return {};
  if (!is_stored) {
    // Exporters give a norm that has no scale and bias constant ones and zeros.
    const bool learned = use.as_bias || (use.as_affine && !is_uniform(tensor)) ||
                         (use.in_spelled_norm && is_vector && tensor.size() > 1);
    if (!learned) return "a Constant node outside a weight's place";
  }
  if (use.as_affine) return {};
  if (is_mask(tensor)) return "a mask";
  if (is_repeated_row(tensor)) return "one row, which the exporter repeated for each position";
  if (use.as_bias) return {};
  if (!use.after_input && (is_vector || use.as_divisor_or_offset)) return "it normalises an input";
  return tensor.size() == 1 && (use.as_divisor_or_offset || is_named_as_helper(candidate.name))
             ? "a scalar"
             : "";
}

size_t hash_of(const Tensor& tensor) {
  return std::hash<std::string_view>()({tensor.data<char>(), tensor.bytes()});
}

}  // namespace

bool Weight::is_as_in_file() const { return hash_in_file == hash_of(storage()); }

Weights::Weights(GraphProto& graph) {
  part_merged_tensors(graph);
  std::vector<Candidate> candidates;
  list_constants(graph, candidates);
  Uses uses = find_uses(graph);
  const std::set<std::string> noted = constant_in_pytorch(graph, candidates, uses);
  for (const Candidate& candidate : candidates) {
    const Tensor& tensor = candidate.proto->tensor;
    if (!is_float(tensor.dtype()) || !constants_.emplace(candidate.name, candidate.proto).second ||
        tensor.rank() == 0 || tensor.size() == 0) {
      continue;
    }
    const Use& use = uses[candidate.name];
    const std::string_view reason =
        use.as_statistic ? ""
        : is_in_frozen_norm(candidate.name, uses)
            ? "part of a frozen batch norm"
            : why_not_trained(candidate, use, noted.contains(candidate.name));
    if (reason.empty()) {
      Weight& added = add(candidate.name, use.as_statistic ? Weight::Statistic : Weight::Parameter,
                          use.readers, use.convolves);
      if (!candidate.is_initializer && !use.as_weight && !use.as_statistic)
        added.hash_in_file = hash_of(added.storage());
    } else {
      exclusions_.push_back({candidate.name, std::string(reason), use.readers,
                             use.has_gradient && !is_compact(tensor.dtype())});
    }
  }
  for (NodeProto& node : graph.nodes) {
    if (!node.outputs.empty() && uses[node.outputs.back()].has_gradient) add_attributes(node);
  }
}

void Weights::add_attributes(NodeProto& node) {
  const std::shared_ptr<const Operator> entry = registry().find(node);
  for (Attribute& attribute : node.attributes) {
    if (!entry || !contains(entry->weight_attributes, attribute.name) || attribute.floats.empty())
      continue;
    const std::string name =
        (node.name.empty() ? node.outputs[0] : node.name) + "." + attribute.name;
    const auto tensor =
        make_tensor(name, Tensor::from({std::ssize(attribute.floats)}, attribute.floats));
    if (!constants_.emplace(name, tensor).second) continue;
    attribute.trained = tensor;
    std::erase_if(attribute.rest,
                  [](const auto& kept) { return kept.first == field::Attribute::Floats; });
    add(name, Weight::Parameter, {node.name}, false);
  }
}

void Weights::merge(const std::string& kept, const std::string& copy) {
  const Weight& gone = *find(copy);
  std::vector<std::string>& readers = by_name_.at(kept)->readers;
  readers.insert(readers.end(), gone.readers.begin(), gone.readers.end());
  erase(copy);
}

void Weights::insert(const std::shared_ptr<TensorProto>& tensor, Weight::Kind kind,
                     const NodeProto& reader) {
  constants_[tensor->name] = tensor;
  add(tensor->name, kind,
      names_as_read(reader, std::ranges::find(reader.inputs, tensor->name) - reader.inputs.begin()),
      reader.op_type.starts_with("Conv"));
}

void Weights::mark_as_adapter(const std::string& name) {
  by_name_.at(name)->kind = Weight::Adapter;
}

void Weights::erase(const std::string& name) {
  constants_.erase(name);
  std::erase_if(exclusions_, [&](const Exclusion& each) { return each.name == name; });
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return;
  // A trainer may still point to it.
  found->second->kind = Weight::Other;
  by_tensor_.erase(found->second->proto.get());
  by_name_.erase(found);
}

Weight& Weights::add(const std::string& name, Weight::Kind kind, std::vector<std::string> readers,
                     bool convolves) {
  const std::shared_ptr<TensorProto>& proto = constants_.at(name);
  const Tensor& given = proto->tensor;
  Axes order = axis_range(0, given.rank());
  if (convolves && given.rank() > 2) {
    order = axis_range(2, given.rank());
    order.insert(order.end(), {1, 0});
  }
  const Strides strides = dense_strides(given.shape(), order);
  if (is_narrow(given.dtype()) || !same_strides(given.shape(), strides, given.strides())) {
    const DType dtype = is_narrow(given.dtype()) ? DType::Float32 : given.dtype();
    const Tensor kept = Tensor(dtype, given.shape()).view(given.shape(), strides);
    kept.copy_from(given);
    proto->tensor = kept;
  }
  if (proto->data_field == 0) {
    proto->data_field = field::Tensor::Raw;
    std::erase_if(proto->rest,
                  [](const auto& kept) { return kept.first == field::Tensor::Int32s; });
  }
  Weight& added = weights_.emplace_back(Weight{name, kind, proto, std::move(readers)});
  by_tensor_[proto.get()] = by_name_[added.name] = &added;
  return added;
}

const Weight* Weights::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const Weight* Weights::find(const TensorProto& tensor) const {
  const auto found = by_tensor_.find(&tensor);
  return found == by_tensor_.end() ? nullptr : found->second;
}

const Weight& Weights::promote(const std::string& name, const std::vector<std::string>& readers) {
  if (is_compact(constants_.at(name)->dtype) && !is_float8(constants_.at(name)->dtype))
    fail("\"{}\" is {}, which cannot be trained", name, constants_.at(name)->dtype);
  if (find(name) != nullptr) return *find(name);
  Weight& added = add(name, Weight::Other, readers, false);
  if (std::ranges::count(exclusions_, name, &Exclusion::name) > 0)
    added.hash_in_file = hash_of(added.storage());
  return added;
}

}  // namespace onnxgrad::onnx
