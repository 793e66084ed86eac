// Helpers shared by the edits of a model's main graph: producer and consumer lookup, constant
// evaluation, dead node removal, shape inference and weight initialisation.
#pragma once

#include <set>

#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/lowering.hpp"

namespace onnxgrad::onnx {

/// A use-def index of a graph. It points into the graph, whose nodes must not move while `maker` is
/// in use.
class Wiring {
 public:
  explicit Wiring(const GraphProto& graph);

  /// The node that produces `name`, or null for an input or initializer.
  const NodeProto* maker(const std::string& name) const;
  /// The number of uses of `name`. A graph output counts as one.
  int readers(const std::string& name) const;
  /// Whether it is computed from stored tensors alone.
  bool is_constant(const std::string& name) const { return constants_.contains(name); }
  /// For a constant: its name, its producer's first input, and so on back to a stored tensor.
  std::vector<std::string> ancestry(const std::string& name) const;
  /// Reserves and returns `wanted`, with a numeric suffix if that name is taken.
  std::string new_name(const std::string& wanted);

 private:
  std::map<std::string, const NodeProto*> makers_;
  std::map<std::string, int, std::less<>> readers_;
  std::set<std::string, std::less<>> constants_, names_;
};

/// Lowers constants, for their types and values.
class Constants {
 public:
  Constants(const ModelProto& model, const Weights& weights, const ir::Evaluator& evaluator);
  ir::Value operator[](const std::string& name);

 private:
  ir::Graph graph_;
  Lowering lowering_;
};

/// The names of all values that the graph's outputs depend on.
std::set<std::string> names_in_use(const GraphProto& graph);
/// Removes the `candidates` that nothing reads any more, and returns them. Intermediate values in
/// `reshaped` lose their value_info, since its shape is stale.
std::vector<std::string> drop_unused(GraphProto& graph, std::set<std::string> candidates,
                                     const std::set<std::string>& reshaped);
/// The output shapes, with 1 for a dynamic batch axis and `length` for other dynamic axes.
std::map<std::string, Shape> output_shapes(const ModelProto& model, const Weights& weights,
                                           const ir::Evaluator& evaluator, int64_t length);
/// The sizes to try for dynamic axes, in order.
constexpr std::array<int64_t, 3> kExampleLengths{32, 224, 1};
/// An output's shape for one sample. Empty if the model cannot be lowered on dummy inputs.
Shape example_shape(const ModelProto& model, const Weights& weights, const std::string& output,
                    const ir::Evaluator& evaluator);
/// Appends a standard node at the model's opset, named after its one output. Returns that name.
std::string append_node(ModelProto& model, std::string_view type, std::vector<std::string> inputs,
                        const std::string& output, const NodeAttributes& attributes = {});

/// Uniform in [-1, 1) / sqrt(fan_in), PyTorch's default initialisation. `key` seeds it.
Tensor random_weight(const ir::Type& type, int64_t fan_in, uint64_t key);
/// The attribute's integer, or `fallback`.
int64_t integer_of(const NodeProto& node, std::string_view attribute, int64_t fallback = 0);

}  // namespace onnxgrad::onnx
