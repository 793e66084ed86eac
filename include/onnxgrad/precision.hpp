// Training in fewer bits.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Of activations and their gradients. Weights, the optimizer's state, sums and the loss stay
/// float32. Fp8 is bfloat16, with 8-bit operands for matmuls and convolutions.
enum class Precision : uint8_t { Fp32, Bf16, Fp16, Fp8 };

/// "fp32", "bf16", "fp16" or "fp8".
Precision precision_named(std::string_view name);
std::string_view name_of(Precision precision);

/// The scale halves if more than the share `threshold` of the tracked gradients' elements reach
/// `edge` times float16's largest value, and else doubles.
struct AutoLossScale {
  double initial = 1;
  double edge = 0.125;
  double threshold = 1e-7;
  int64_t period = 1;  // Steps from one count to the next.
  /// "all", "conv_matmul", or the tensors whose gradients are tracked.
  std::variant<std::string, std::vector<std::string>> track = "all";
};

/// By default it is automatic for Fp16 and for float16 weights, and else there is none. A number is
/// a fixed scale.
using LossScale = std::variant<std::monostate, double, AutoLossScale>;

/// Refuses arguments that are out of range.
void validate(const LossScale& scale);

}  // namespace onnxgrad
#pragma GCC visibility pop
