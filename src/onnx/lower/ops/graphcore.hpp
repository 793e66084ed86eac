// Definitions in standard ONNX operators, which an export uses in place of the operators of
// Graphcore's PopART and of its scaled FP8 matmuls and convolutions.
#pragma once

#include "onnxgrad/operators.hpp"

namespace onnxgrad::onnx {

constexpr const char* kGraphcore = "ai.graphcore";
/// The fraction of large gradients above which LossScaleUpdate halves its factor.
constexpr double kLossScaleThreshold = 1e-7;

Definition graphcore_form(std::string_view name);
Definition scaled_fp8_form(const std::string& op);
/// The operator, with each FP8 input as float16, and its outputs back in the first input's type.
Definition in_float16_form(const std::string& op, size_t outputs);

}  // namespace onnxgrad::onnx
