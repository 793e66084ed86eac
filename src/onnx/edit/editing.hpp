// What changing the layers of a file's main graph takes.
#pragma once

#include <set>

#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/lowering.hpp"

namespace onnxgrad::onnx {

/// It points into the graph, whose nodes must not move while `maker` is used.
class Wiring {
 public:
  explicit Wiring(const GraphProto& graph);

  /// Null for an input or initializer.
  const NodeProto* maker(const std::string& name) const;
  /// A graph output counts as one.
  int readers(const std::string& name) const;
  /// Whether no input leads to it.
  bool is_constant(const std::string& name) const { return constants_.contains(name); }
  /// For a constant: its name, that of its maker's first input, and so on to a stored tensor.
  std::vector<std::string> ancestry(const std::string& name) const;
  /// `wanted`, or else a name like it that the graph lacks.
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

/// What the outputs depend on.
std::set<std::string> names_in_use(const GraphProto& graph);
/// Removes those of `candidates` that nothing reads any more, and returns them. Inner values in
/// `reshaped` lose their declarations.
std::vector<std::string> drop_unused(GraphProto& graph, std::set<std::string> candidates,
                                     const std::set<std::string>& reshaped);
/// The outputs' shapes for a batch of one, with `length` for other open sizes.
std::map<std::string, Shape> output_shapes(const ModelProto& model, const Weights& weights,
                                           const ir::Evaluator& evaluator, int64_t length);
/// What is tried for open sizes, in turn.
constexpr std::array<int64_t, 3> kExampleLengths{32, 224, 1};
/// An output's shape for one sample. Empty if the model cannot be lowered on made-up inputs.
Shape example_shape(const ModelProto& model, const Weights& weights, const std::string& output,
                    const ir::Evaluator& evaluator);
/// Appends a standard node at the model's opset, with the name of its one output.
std::string append_node(ModelProto& model, std::string_view type, std::vector<std::string> inputs,
                        const std::string& output, const NodeAttributes& attributes = {});

/// Uniform within 1 / sqrt(fan_in), as PyTorch starts its layers.
Tensor random_weight(const ir::Type& type, int64_t fan_in, uint64_t key);
/// The attribute's integer, or `fallback`.
int64_t integer_of(const NodeProto& node, std::string_view attribute, int64_t fallback = 0);

}  // namespace onnxgrad::onnx
