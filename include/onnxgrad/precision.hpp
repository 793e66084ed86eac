// Mixed-precision training, and loss scaling.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "onnxgrad/options.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// The type of activations and their gradients. Weights, the optimizer's state, sums and the loss
/// stay float32. Fp8 is bfloat16, with 8-bit operands for matmuls and convolutions.
enum class Precision : uint8_t { Fp32, Bf16, Fp16, Fp8 };

/// "fp32", "bf16", "fp16" or "fp8".
Precision precision_named(std::string_view name);
std::string_view name_of(Precision precision);

/// The scale halves if more than the fraction `threshold` of the tracked gradients' elements reach
/// `edge` times float16's largest value, and else doubles.
struct AutoLossScale {
  double initial = 1;
  double edge = 0.125;
  double threshold = 1e-7;
  int64_t period = 1;
  std::variant<std::string, std::vector<std::string>> track = "all";

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Precision, "loss-scale-");
    schema.add("initial", initial, "Where an automatic scale starts.",
               {.least = 0x1p-24, .most = 0x1p40, .is_positional = true});
    schema.add("edge", edge,
               "The fraction of float16's largest value from which a gradient counts as large.",
               {.least = 0, .most = 1});
    schema.add("threshold", threshold,
               "The fraction of large gradients above which the scale halves.",
               {.least = 0, .most = 1});
    schema.add("period", period, "The steps from one count of large gradients to the next.",
               {.least = 1});
    schema.add("track", track, "The gradients that are counted. It may also be a list of tensors.",
               {.choices = {"all", "conv_matmul"}});
  }
};

/// By default it is automatic for Fp16 and for float16 weights, and else there is none. A number is
/// a fixed scale.
using LossScale = std::variant<std::monostate, double, AutoLossScale>;

/// Refuses arguments that are out of range.
void validate(const LossScale& scale);

}  // namespace onnxgrad
#pragma GCC visibility pop
