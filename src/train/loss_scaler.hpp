// A trainer's loss scale: its state, and its share of each step's graph.
#pragma once

#include "graph/graph.hpp"
#include "onnx/proto.hpp"
#include "onnxgrad/precision.hpp"

namespace onnxgrad {

class LossScaler {
 public:
  /// `half` says whether the default is to scale.
  LossScaler(const LossScale& given, bool half, const onnx::GraphProto& graph);

  bool is_active() const { return active_; }
  bool is_automatic() const { return automatic_.has_value(); }
  double scale() const { return initial_ * factor_.item(); }
  int64_t skipped_steps() const { return skipped_; }
  /// The tensors that need a Proxy behind them. Absent if proxies mean nothing.
  std::optional<std::vector<std::string>> proxies() const;
  /// Whether the step that follows `steps` updates counts its gradients.
  bool counts_after(int64_t steps) const { return automatic_ && steps % automatic_->period == 0; }

  /// The scale as a float32 scalar. It comes first in each graph.
  ir::Value begin(ir::Graph& graph);
  /// The gradients that an automatic scale counts, among those that lead to `gradients`.
  ir::Values tracked(const ir::Values& gradients) const;
  /// Updates the scale, and returns whether `results` are all finite.
  ir::Value finish(const ir::Values& tracked, const ir::Values& results, bool counts) const;

  /// Raises if too many steps in a row were skipped.
  void record(bool applied);

 private:
  bool active_;
  std::optional<AutoLossScale> automatic_;
  double initial_ = 1;
  Tensor factor_ = Tensor::scalar(DType::Float32, 1);
  int64_t skipped_ = 0, skipped_in_a_row_ = 0;
  ir::Value factor_value_, scale_value_;  // In the graph that is being built.
};

}  // namespace onnxgrad
