// The view of an ONNX node that an operator's lowering function gets: its lowered inputs, checked
// access to its attributes, and services such as subgraphs and random numbers.
#pragma once

#include "core/convert.hpp"
#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "onnx/lower/lowering.hpp"

namespace onnxgrad::onnx {

using Integers = std::vector<int64_t>;

class Node {
 public:
  Node(const NodeProto& proto, const ir::Values& inputs, Lowering& lowering)
      : proto_(proto), lowering_(lowering), inputs_(inputs), read_(proto.attributes.size()) {}

  const NodeProto& proto() const { return proto_; }
  ir::Graph& graph() const { return lowering_.graph_; }
  int64_t opset() const { return proto_.opset; }
  Lowering& lowering() const { return lowering_; }

  /// Absent ones are default Values.
  const ir::Values& inputs() const { return inputs_; }
  ir::Value optional(size_t index) const {
    return index < inputs_.size() ? inputs_[index] : ir::Value();
  }
  ir::Value input(size_t index) const;
  /// An input that must have this shape, or this many axes.
  ir::Value shaped(size_t index, const Shape& shape) const;
  ir::Value ranked(size_t index, int rank) const;
  /// At least one, and none absent.
  ir::Values all_inputs() const;
  bool wants(size_t output) const;
  /// The initializer at an input, if it is held packed (see int4_packing.hpp). Otherwise null.
  const TensorProto* packed(size_t index) const;

  /// These read an input's values at lowering time. If it is not constant, they add a guard, which
  /// checks at run time that the values are still the same.
  Integers known_integers(size_t index) const;
  double known_number(size_t index) const;
  int64_t known_integer(size_t index) const { return convert<int64_t>(known_number(index)); }

  /// Without a fallback, the attribute is required.
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {});
  bool flag(std::string_view name, bool fallback = false) {
    return integer(name, fallback ? 1 : 0) != 0;
  }
  double number(std::string_view name, std::optional<double> fallback = {});
  /// Empty if it is absent.
  std::vector<double> numbers(std::string_view name);
  std::string text(std::string_view name, const std::string& fallback);
  /// The position in `choices` of the attribute's text. The first is the default.
  size_t choice(std::string_view name, const std::vector<std::string>& choices);
  int axis(std::string_view name, std::optional<int64_t> fallback, int rank);
  DType dtype(std::string_view name, std::optional<DType> fallback = {});
  /// A list that is an attribute in older opsets and input `index` in newer ones.
  std::optional<Integers> integers(std::string_view name, std::optional<size_t> index = {});
  const Attribute* attribute(std::string_view name);
  /// Fails on an attribute that the lowering function did not read, since ignoring it might change
  /// the result. To accept one without using it, call `attribute`.
  void refuse_unread_attributes() const;

  ir::Value constant(const Integers& values) const;
  ir::Value value_of(const TensorProto& tensor) const { return lowering_.value_of(tensor); }
  const GraphProto& body(std::string_view name);
  ir::Values subgraph(std::string_view name, const ir::Values& arguments);

  /// Whether the node runs in training mode. `as_written` is called only under Mode::AsWritten.
  bool is_training(const std::function<bool()>& as_written) const;
  /// Uniform random numbers, from a separate stream for each node and each loop iteration.
  ir::Value random_uniform(const Shape& shape) const;
  /// In training, replaces the running statistic at input `index` with what `update` makes of it.
  void update_statistic(size_t index, const std::function<ir::Value(ir::Value)>& update) const;

  // These two are empty unless a model that was exported with a fixed batch size runs at another
  // (see Rebatching).

  /// The axis of input `index` that holds the samples, if it has one.
  std::optional<int> batch_axis(size_t index) const;
  /// For a node that reshapes its first input: the shape that it gave at the exported batch size,
  /// with the batch axis rescaled.
  std::optional<Shape> rebatched_shape() const;

 private:
  const Rebatching* rebatching() const;

  const NodeProto& proto_;
  Lowering& lowering_;
  const ir::Values& inputs_;
  std::vector<bool> read_;
};

/// Counts negative axes from the end, sorts, and refuses repeats.
Axes normalize_axes(const Integers& axes, int rank);

}  // namespace onnxgrad::onnx
