// Standardising a table's columns and its target inside the model, so that the file still takes and
// gives raw numbers.
#pragma once

#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

/// The input becomes (x - mean) / deviation ahead of its layer, and the output y * deviation +
/// mean.
struct Scaling {
  enum Side : uint8_t { Input, Output };
  Side side;
  std::string tensor;  // The input or output.
  std::vector<double> mean, deviation;
  int later_axes = 0;  // After the one that has a number for each column.
};

/// The layers that an input reaches as it is, but for being moved, picked from or joined.
struct FirstLayers {
  /// Empty if anything else reads it, such as arithmetic that may scale it already.
  std::vector<const NodeProto*> nodes;
  bool are_direct = true;           // Each is a product with the columns as they are.
  bool has_channels_first = false;  // A convolution takes axis 1 for the channels.
};
FirstLayers layers_reading(const GraphProto& graph, const std::string& input);

/// Adds two nodes and their constants, in place of any that are on that side.
void set_scaling(ModelProto& model, Weights& weights, const Scaling& scaling);
void remove_scaling(ModelProto& model, Weights& weights, Scaling::Side side);
std::optional<Scaling> scaling_of(const GraphProto& graph, Scaling::Side side);
/// The name of an output's value before any scaling.
std::string before_scaling(const GraphProto& graph, const std::string& output);
bool is_scaling_node(const NodeProto& node);

}  // namespace onnxgrad::onnx
