// Standardises tabular inputs and regression targets by adding nodes to the model, so that the
// exported model still takes and returns raw values.
#pragma once

#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

/// The input becomes (x - mean) / deviation ahead of its layer, and the output y * deviation +
/// mean.
struct Scaling {
  enum Side : uint8_t { Input, Output };
  Side side;
  std::string tensor;  // The name of the graph input or output.
  std::vector<double> mean, deviation;
  int later_axes = 0;  // How many axes follow the feature axis: 0 or 1.
};

/// The layers that read an input unscaled, through at most reshaping, slicing and concatenation.
struct FirstLayers {
  /// Empty if anything else reads it, such as arithmetic that may scale it already.
  std::vector<const NodeProto*> nodes;
  bool are_direct = true;  // Each is a matmul that reads the columns in their original order.
  bool has_channels_first = false;  // A convolution takes axis 1 for the channels.
};
FirstLayers layers_reading(const GraphProto& graph, const std::string& input);

/// Adds the two scaling nodes and their constants, replacing any earlier scaling on that side.
void set_scaling(ModelProto& model, Weights& weights, const Scaling& scaling);
void remove_scaling(ModelProto& model, Weights& weights, Scaling::Side side);
std::optional<Scaling> scaling_of(const GraphProto& graph, Scaling::Side side);
/// The name of an output's value before any scaling.
std::string before_scaling(const GraphProto& graph, const std::string& output);
bool is_scaling_node(const NodeProto& node);

}  // namespace onnxgrad::onnx
