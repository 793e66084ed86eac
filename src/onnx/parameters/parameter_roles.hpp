// A dataflow analysis of the ONNX graph that finds how each value is used: as a weight, a bias, a
// norm's scale and so on. It needs no shapes. The parameter rules read its results.
#pragma once

#include <unordered_map>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// The uses of one value, looking through nodes that only move or convert it (Role::Moved).
struct Use {
  bool is_read = false;
  bool has_gradient = false;  // A gradient reaches it from some graph output.
  bool as_weight = false, as_affine = false, as_statistic = false;
  bool as_bias = false;          // Added to the result of a matmul or conv.
  bool in_spelled_norm = false;  // The scale or shift of a norm that is decomposed into arithmetic.
  bool weights_softmax_output = false;  // It is the weight of a layer that reads a softmax.
  bool as_scatter_base = false;         // It is the base tensor of a scatter.
  bool as_divisor_or_offset = false;    // The second operand of Div, Sub or Pow.
  bool as_placeholder = false;  // Where exporters fill in ones or zeros that the model lacks.
  bool as_quantization_scale = false;  // It scales or shifts what was quantized to integers.
  bool as_table = false;               // It is the data of a Gather, as an embedding table is.
  bool as_matrix = false;              // It is the weight of a MatMul or Gemm.
  /// It looks like a spectrogram's filter: it is applied to a linear function of a graph input, and
  /// only the magnitude, sqrt(re^2 + im^2), of the result reaches a layer.
  bool as_spectrogram_filter = false;
  /// Intermediate facts for `as_spectrogram_filter`. bypasses_magnitude: some path from it to an
  /// output is not linear operators followed by such a magnitude. bypasses_sum: the same for a
  /// value that is already a square, so some path is not moves followed by the sum.
  bool bypasses_magnitude = false, bypasses_sum = false;
  bool convolves = false;    // It is itself a convolution's weight.
  bool feeds_layer = false;  // It leads to a node that has a weight.
  /// False if its only uses are arithmetic on a graph input ahead of a layer, as for an input's
  /// mean.
  bool after_input = false;
  std::vector<std::string> readers;
};
using Uses = std::unordered_map<std::string_view, Use>;

inline bool is_quantized_type(DType dtype) {
  return dtype == DType::Int8 || dtype == DType::UInt8 || dtype == DType::Int4 ||
         dtype == DType::UInt4;
}

Uses find_uses(const GraphProto& graph);

}  // namespace onnxgrad::onnx
