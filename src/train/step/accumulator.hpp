// Gradient accumulation: the sums over the micro-batches of one update. A step among replicas
// always accumulates, even if it has a single micro-batch.
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"
#include "passes/autodiff/autodiff.hpp"
#include "train/optimizers/loss_scaler.hpp"

namespace onnxgrad {

/// One term of the loss, or the caller's output gradients. Each is a mean with its own denominator,
/// such as its count of valid labels, so under accumulation each is differentiated and summed by
/// itself.
struct GradientPart {
  std::string name;  // The term's number, or "given".
  std::vector<ir::Seed> seeds;
  ir::Value weight;        // The denominator of its mean. It is absent for a plain sum.
  ir::Value factor{};      // Turns its mean gradients back into sums, if there is a weight.
  ir::Values gradients{};  // For each trained weight. Some may be absent.

  ir::Value sum_for(size_t weight_index) const;
};

struct Accumulator {
  /// "T/gradient/NAME" and "T/weight" for each part T, and the loss scale's counts. Checkpoints
  /// store them under these keys.
  Tensors sums;
  int64_t pending = 0;  // The number of micro-batches in `sums`.

  /// Adds to the sum of that key, which starts as zeros in the shape and strides of `like`.
  void add(const std::string& key, const Tensor& like, ir::Value added);
  void clear();
};

inline std::string gradient_key(const std::string& part, const onnx::Weight& weight) {
  return part + "/gradient/" + weight.name;
}
inline bool is_gradient_key(std::string_view key) { return key.find("/gradient/") != key.npos; }

/// The members of Counts, and their keys among the sums.
inline constexpr std::array kCounts{std::pair(&LossScaler::Counts::not_finite, "not_finite"),
                                    std::pair(&LossScaler::Counts::upper, "upper"),
                                    std::pair(&LossScaler::Counts::tracked, "tracked")};

/// `x * factor`, in float32 if `x` is narrower.
ir::Value times(ir::Value x, ir::Value factor);
/// What a loss's sum was divided by: its weight, or 1 if that is 0.
ir::Value divisor_for(ir::Value weight);

}  // namespace onnxgrad
