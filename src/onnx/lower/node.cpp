// Reading inputs and attributes, with errors that name them.
#include "onnx/lower/node.hpp"

#include "core/random.hpp"
#include "onnx/io/int4_packing.hpp"

namespace onnxgrad::onnx {
namespace {

template <class T>
const T& single(const std::vector<T>& values, std::string_view name, std::string_view kind) {
  if (values.size() != 1) fail("the attribute \"{}\" must be one {}", name, kind);
  return values[0];
}

template <class T>
T required(const std::optional<T>& fallback, std::string_view name) {
  if (!fallback) fail("the attribute \"{}\" is missing", name);
  return *fallback;
}

}  // namespace

ir::Value Node::input(size_t index) const {
  if (!optional(index)) fail("input {} is missing", index);
  return inputs_[index];
}

ir::Value Node::shaped(size_t index, const Shape& shape) const {
  if (input(index).shape() != shape)
    fail("input {} must have the shape {}, but has {}", index, shape, input(index).shape());
  return input(index);
}

ir::Value Node::ranked(size_t index, int rank) const {
  if (input(index).rank() != rank)
    fail("input {} must have {} axes, but its shape is {}", index, rank, input(index).shape());
  return input(index);
}

ir::Values Node::all_inputs() const {
  for (size_t index = 0; index < std::max<size_t>(inputs_.size(), 1); ++index) input(index);
  return inputs_;
}

bool Node::wants(size_t output) const {
  return output < proto_.outputs.size() && !proto_.outputs[output].empty();
}

const TensorProto* Node::packed(size_t index) const {
  const ir::Value given = input(index);
  for (const Lowering::Scope& scope : lowering_.scopes_) {
    const auto found = scope.initializers.find(proto_.inputs[index]);
    // An input may replace the initializer. If none has, unpacking it again gives the same node.
    if (found != scope.initializers.end() && found->second->packed_shape &&
        unpacked(graph(), *found->second).id() == given.id())
      return found->second;
  }
  return nullptr;
}

Integers Node::known_integers(size_t index) const {
  const ir::Value value = input(index);
  if (!is_integer(value.dtype()) || value.rank() > 1) {
    fail("input {} must be a list of integers, but is {} {}", index, value.dtype(), value.shape());
  }
  return graph().known(value).to_vector<int64_t>();
}

double Node::known_number(size_t index) const {
  const ir::Value value = input(index);
  if (value.size() != 1) {
    fail("input {} must have one element, but its shape is {}", index, value.shape());
  }
  return graph().known(value).item();
}

const Attribute* Node::attribute(std::string_view name) {
  const Attribute* found = proto_.find(name);
  if (found != nullptr) read_[found - proto_.attributes.data()] = true;
  return found;
}

int64_t Node::integer(std::string_view name, std::optional<int64_t> fallback) {
  const Attribute* found = attribute(name);
  return found != nullptr ? single(found->integers, name, "integer") : required(fallback, name);
}

double Node::number(std::string_view name, std::optional<double> fallback) {
  const Attribute* found = attribute(name);
  return found != nullptr ? single(found->floats, name, "float") : required(fallback, name);
}

std::vector<double> Node::numbers(std::string_view name) {
  const Attribute* found = attribute(name);
  return found != nullptr ? std::vector<double>(found->floats.begin(), found->floats.end())
                          : std::vector<double>();
}

std::string Node::text(std::string_view name, const std::string& fallback) {
  const Attribute* found = attribute(name);
  return found != nullptr ? single(found->texts, name, "string") : fallback;
}

size_t Node::choice(std::string_view name, const std::vector<std::string>& choices) {
  const std::string given = text(name, choices[0]);
  if (given.empty()) return 0;
  if (!contains(choices, given)) {
    fail("{} is \"{}\", but must be one of {}", name, given, quoted_list(choices));
  }
  return std::ranges::find(choices, given) - choices.begin();
}

int Node::axis(std::string_view name, std::optional<int64_t> fallback, int rank) {
  return normalize_axis(integer(name, fallback), rank);
}

DType Node::dtype(std::string_view name, std::optional<DType> fallback) {
  if (proto_.find(name) == nullptr || (fallback && integer(name) == 0))
    return required(fallback, name);
  const DType found = dtype_numbered(integer(name));
  if (found == DType::Undefined)
    fail("the element type, {}, is not supported", type_named(integer(name)));
  return found;
}

std::optional<Integers> Node::integers(std::string_view name, std::optional<size_t> index) {
  if (const Attribute* found = attribute(name)) {
    if (!found->floats.empty() || !found->texts.empty() || found->tensor) {
      fail("the attribute \"{}\" must be a list of integers", name);
    }
    return found->integers;
  }
  if (index && optional(*index)) return known_integers(*index);
  return std::nullopt;
}

void Node::refuse_unread_attributes() const {
  for (size_t i = 0; i < read_.size(); ++i) {
    const std::string& name = proto_.attributes[i].name;
    // Those that start with "__" are hints for other hardware.
    if (!read_[i] && !name.starts_with("__") && name != "consumed_inputs") {
      fail("the attribute \"{}\" is not supported", name);
    }
  }
}

ir::Value Node::constant(const Integers& values) const {
  return graph().constant(Tensor::from({std::ssize(values)}, values));
}

const GraphProto& Node::body(std::string_view name) {
  const Attribute* found = attribute(name);
  if (found == nullptr || !found->graph) fail("the subgraph \"{}\" is missing", name);
  return *found->graph;
}

ir::Values Node::subgraph(std::string_view name, const ir::Values& arguments) {
  return lowering_.lower_subgraph(body(name), arguments);
}

bool Node::is_training(const std::function<bool()>& as_written) const {
  const LoweringOptions& options = lowering_.options_;
  if (options.mode == Mode::AsWritten) return as_written();
  return options.mode == Mode::Training && !(options.is_frozen && options.is_frozen(proto_));
}

ir::Value Node::random_uniform(const Shape& shape) const {
  uint64_t stream = lowering_.draws_[proto_.outputs[0]]++;
  for (const char letter : proto_.outputs[0])
    stream = random_bits(stream, static_cast<uint8_t>(letter));
  const ir::Value offset = ir::reshape(constant({static_cast<int64_t>(stream)}), {});
  return ir::random_uniform(lowering_.options_.random_key + offset, shape);
}

void Node::update_statistic(size_t index, const std::function<ir::Value(ir::Value)>& update) const {
  const Weight* weight = lowering_.weights_.find(proto_.inputs[index]);
  if (lowering_.options_.mode != Mode::Training || weight == nullptr) return;
  if (weight->leader != nullptr) weight = weight->leader;
  ir::Value& current = lowering_.statistics_[weight->name];
  current = update(current ? current : lowering_.state_of(*weight));
}

const Rebatching* Node::rebatching() const {
  return lowering_.rebatching_ && lowering_.scopes_.size() == 1 ? &*lowering_.rebatching_ : nullptr;
}

std::optional<int> Node::batch_axis(size_t index) const {
  if (rebatching() == nullptr) return std::nullopt;
  return rebatching()->batch_axis(proto_.inputs[index], input(index));
}

std::optional<Shape> Node::rebatched_shape() const {
  return rebatching() != nullptr ? rebatching()->reshaped(proto_, input(0)) : std::nullopt;
}

Axes normalize_axes(const Integers& axes, int rank) {
  Axes result;
  for (const int64_t axis : axes) result.push_back(normalize_axis(axis, rank));
  std::ranges::sort(result);
  if (std::ranges::adjacent_find(result) != result.end()) fail("the axes {} repeat one", axes);
  return result;
}

}  // namespace onnxgrad::onnx
