// How each value of a file is used, as far as that shows without shapes.
#pragma once

#include <unordered_map>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Uses are seen through nodes that only move or convert a value.
struct Use {
  bool is_read = false;
  bool has_gradient = false;  // From some output.
  bool as_weight = false, as_affine = false, as_statistic = false;
  bool as_bias = false;               // Added to the result of a matmul or conv.
  bool in_spelled_norm = false;       // It scales or shifts what a deviation has divided.
  bool weighs_shares = false;         // It is the weight of a layer that reads a softmax.
  bool as_canvas = false;             // Other values are scattered into it.
  bool as_divisor_or_offset = false;  // Or as an exponent.
  bool as_placeholder = false;        // Where exporters fill in ones or zeros that the model lacks.
  bool as_quantization_scale = false;  // It scales or shifts what was quantized to integers.
  bool as_table = false;               // Rows of it are looked up.
  bool as_matrix = false;              // It is the weight of a MatMul or Gemm.
  /// It filters the input, and nothing but the magnitude of pairs of results goes on to a layer.
  bool in_front_end = false;
  /// Some use of it leads to an output other than through linear steps and then such a magnitude,
  /// and the same for one that must be a square.
  bool bypasses_magnitude = false, bypasses_sum = false;
  bool convolves = false;    // It is itself a convolution's weight.
  bool feeds_layer = false;  // It leads to a node that has a weight.
  bool after_input = false;  // Some use is not arithmetic on an input ahead of a layer.
  std::vector<std::string> readers;
};
using Uses = std::unordered_map<std::string_view, Use>;

inline bool is_quantized_type(DType dtype) {
  return dtype == DType::Int8 || dtype == DType::UInt8 || dtype == DType::Int4 ||
         dtype == DType::UInt4;
}

Uses find_uses(const GraphProto& graph);

}  // namespace onnxgrad::onnx
