// Builds the list of weights, and maintains it as edits add, tie and remove tensors.
#include "onnx/parameters/weights.hpp"

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/registry.hpp"
#include "onnx/parameters/constant_kinds.hpp"
#include "onnx/parameters/parameter_rules.hpp"
#include "onnx/parameters/undo_deduplication.hpp"

namespace onnxgrad::onnx {
namespace {

size_t hash_of(const Tensor& stored) {
  const Tensor tensor = widened(stored);
  return std::hash<std::string_view>()({tensor.data<char>(), tensor.bytes()});
}

}  // namespace

Tensor transposed(const Tensor& x) {
  return x.view({x.shape().rbegin(), x.shape().rend()}, {x.strides().rbegin(), x.strides().rend()});
}

bool Weight::is_as_in_file() const { return hash_in_file == hash_of(storage()); }

Weights::Weights(ModelProto& model) {
  const std::map<std::string, std::string> parted = undo_deduplication(model.graph);
  const std::vector<Candidate> candidates = list_constants(model.graph);
  ParameterRules rules(model, candidates);
  const Wiring wiring(model.graph);
  for (const Candidate& candidate : candidates) {
    const Tensor& tensor = candidate.proto->tensor;
    if (!is_float(tensor.dtype()) || !constants_.emplace(candidate.name, candidate.proto).second ||
        tensor.size() == 0) {
      continue;
    }
    const Use& use = rules.uses[candidate.name];
    // Most scalars are literals, and the exporter deduplicates those with any parameter of equal
    // value. So a scalar is a parameter only if PyTorch declares it and it has a single reader.
    const bool is_scalar = tensor.rank() == 0;
    if (is_scalar && !(use.has_gradient && !is_compact(tensor.dtype()) &&
                       rules.declared.parameters.contains(candidate.name) &&
                       wiring.readers(candidate.name) == 1))
      continue;
    const Verdict verdict = use.as_statistic || is_scalar ? Verdict() : rules.decide(candidate);
    if (!verdict.reason.empty()) {
      exclusions_.push_back({candidate.name, std::string(verdict.reason), use.readers,
                             use.has_gradient && !is_compact(tensor.dtype()), use.convolves});
      continue;
    }
    Weight& added = add(candidate.name, use.as_statistic ? Weight::Statistic : Weight::Parameter,
                        use.readers, use.convolves);
    added.is_table = use.as_table;
    if (use.as_table) added.padding_row = only_zero_row(added.storage());
    added.is_matrix = use.as_matrix;
    added.declared_as = rules.declared.sources[candidate.name];
    if (parted.contains(candidate.name)) added.split_from = parted.at(candidate.name);
    if (verdict.overrules || is_scalar ||
        (!candidate.is_initializer && !use.as_weight && !use.as_statistic))
      added.hash_in_file = hash_of(added.storage());
  }
  for (NodeProto& node : model.graph.nodes) {
    if (!node.outputs.empty() && rules.uses[node.outputs.back()].has_gradient) add_attributes(node);
  }
}

void Weights::follow(const Weight& follower, const Weight* leader, bool is_transposed) {
  Weight& own = *by_name_.at(follower.name);
  Tensor& storage = own.proto->tensor;
  if (leader == nullptr) {
    if (own.leader != nullptr) {
      const Tensor shared = std::exchange(
          storage, Pageable::zeros(storage.dtype(), storage.shape(), row_major(storage.shape())));
      storage.copy_from(shared);
    }
  } else {
    storage = is_transposed ? transposed(leader->storage()) : leader->storage();
  }
  own.leader = leader;
  own.is_transposed = is_transposed;
}

void Weights::store_as(const Weight& weight, DType dtype, MaxMemory max_memory) {
  if (weight.leader != nullptr) return store_as(*weight.leader, dtype, max_memory);
  Tensor& storage = weight.proto->tensor;
  storage = converted_copy(storage, dtype, storage.strides(), max_memory);
  for (const Weight& other : weights_) {
    if (other.leader == &weight) follow(other, &weight, other.is_transposed);
  }
}

void Weights::mark_as_trained(const Weight& weight) {
  by_name_.at(weight.name)->was_trained = true;
}

std::function<void()> Weights::snapshot() {
  std::vector<Tensor> storages;
  for (const Weight& weight : weights_) storages.push_back(weight.storage());
  return [this, storages, before = *this] {
    // Trainers hold pointers to the weights, so each is restored in place.
    for (size_t i = 0; i < weights_.size(); ++i) {
      Weight& weight = weights_[i];
      const Weight old =
          i < storages.size() ? before.weights_[i] : Weight{"", Weight::Other, {}, {}};
      std::tie(weight.kind, weight.was_trained, weight.leader, weight.is_transposed) =
          std::tie(old.kind, old.was_trained, old.leader, old.is_transposed);
      if (i < storages.size()) weight.proto->tensor = storages[i];
    }
    std::tie(constants_, by_name_, by_tensor_, exclusions_) =
        std::tie(before.constants_, before.by_name_, before.by_tensor_, before.exclusions_);
  };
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
      reader.op_type.starts_with("Conv"))
      .was_trained = kind == Weight::Parameter;
}

void Weights::mark_as_adapter(const std::string& name) {
  by_name_.at(name)->kind = Weight::Adapter;
}

void Weights::erase(const std::string& name) {
  constants_.erase(name);
  std::erase_if(exclusions_, [&](const Exclusion& each) { return each.name == name; });
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return;
  for (const Weight& other : weights_) {
    if (other.leader != nullptr && (&other == found->second || other.leader == found->second))
      follow(other, nullptr);
  }
  // A trainer may still point to the Weight, so it stays in `weights_` and is only unlisted.
  found->second->was_trained = false;
  found->second->kind = Weight::Other;
  by_tensor_.erase(found->second->proto.get());
  by_name_.erase(found);
}

Weight& Weights::add(const std::string& name, Weight::Kind kind, std::vector<std::string> readers,
                     bool convolves) {
  const std::shared_ptr<TensorProto>& proto = constants_.at(name);
  const Tensor& given = proto->tensor;
  Axes order = axis_range(0, given.rank());
  // A conv weight [filters, channels, taps...] is stored as [taps..., channels, filters].
  if (convolves && given.rank() > 2) {
    order = axis_range(2, given.rank());
    order.insert(order.end(), {1, 0});
  }
  const Strides strides = dense_strides(given.shape(), order);
  // A large matrix may stay frozen, and then needs no float32 copy.
  const bool is_large = given.bytes() >= kSmallestPageable;
  const bool stays =
      is_large && kind == Weight::Parameter && given.rank() == 2 && size_of(given.dtype()) == 2;
  const DType dtype = stays ? given.dtype() : wide(given.dtype());
  if (dtype != given.dtype() || !same_strides(given.shape(), strides, given.strides()) ||
      (is_large && !Pageable::of(given)))
    proto->tensor = converted_copy(given, dtype, strides, std::nullopt);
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
  const auto excluded = std::ranges::find(exclusions_, name, &Exclusion::name);
  const bool was_excluded = excluded != exclusions_.end();
  Weight& added = add(name, Weight::Other, readers, was_excluded && excluded->convolves);
  if (was_excluded) added.hash_in_file = hash_of(added.storage());
  return added;
}

}  // namespace onnxgrad::onnx
