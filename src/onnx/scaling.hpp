// Standardising a table's columns and its target inside the model, so that the file still takes and
// gives raw numbers.
#pragma once

#include "onnx/weights.hpp"

namespace onnxgrad::onnx {

/// The input becomes (x - mean) / deviation ahead of its layer, and the output y * deviation +
/// mean.
struct Scaling {
  enum Side : uint8_t { Input, Output };
  Side side;
  std::string tensor;  // The input or output.
  std::vector<double> mean, deviation;
};

/// The layers that read an input directly, or through Cast, Identity or Flatten. Empty if anything
/// else does, such as arithmetic that may scale it already.
std::vector<const NodeProto*> layers_reading(const GraphProto& graph, const std::string& input);

/// Adds two nodes and their constants, or gives those that are there new values.
void set_scaling(ModelProto& model, Weights& weights, const Scaling& scaling);
std::optional<Scaling> scaling_of(const GraphProto& graph, Scaling::Side side);
bool is_scaling_node(const NodeProto& node);

}  // namespace onnxgrad::onnx
