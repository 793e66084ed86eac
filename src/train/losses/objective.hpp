// What a trainer minimises: no loss, one, or a weighted sum of several.
#pragma once

#include "onnx/lower/lowering.hpp"
#include "train/losses/loss_term.hpp"

namespace onnxgrad {

class Objective {
 public:
  Objective(const Loss& loss, const onnx::GraphProto& graph);

  /// With automatic choices as they have been settled.
  Loss loss() const;
  /// The weight of each term.
  const std::vector<double>& factors() const { return factors_; }
  /// The model's tensors that the terms read, and the batch's keys.
  const std::vector<std::string>& reads() const { return reads_; }
  const std::vector<std::string>& keys() const { return keys_; }

  /// The first term that compares an output with class labels or regression targets, or null.
  const LossTerm* judged() const;

  /// One for each term. `given` has a value for each key.
  std::vector<Score> build(onnx::Lowering& lowering, std::span<const ir::Value> given,
                           int64_t samples, ir::Value random_key, const LabelEvidence& evidence);

 private:
  void add(const Loss& loss, double factor, const onnx::GraphProto& graph);

  bool is_sum_;
  std::vector<LossTerm> terms_;
  std::vector<double> factors_;
  std::vector<std::string> reads_, keys_;
};

}  // namespace onnxgrad
