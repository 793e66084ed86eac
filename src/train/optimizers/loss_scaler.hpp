// A trainer's loss scale: its state, and its share of each step's graph.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"
#include "onnxgrad/precision.hpp"

namespace onnxgrad {

class LossScaler {
 public:
  /// `half` says whether the default is to scale.
  LossScaler(const LossScale& given, bool half, const onnx::GraphProto& graph);

  bool is_active() const { return active_; }
  bool is_automatic() const { return automatic_.has_value(); }
  double scale() const { return initial_ * factor_.item(); }
  /// A fixed scale stays as it is, and so does any for NaN.
  void set_scale(double scale) const;
  /// The tensors that need a Proxy behind them. Absent if proxies mean nothing.
  std::optional<std::vector<std::string>> proxies() const;
  /// Whether the step that follows `steps` updates counts its gradients.
  bool counts_after(int64_t steps) const { return automatic_ && steps % automatic_->period == 0; }

  /// The scale as a float32 scalar. It comes first in each graph.
  ir::Value begin(ir::Graph& graph);
  /// The gradients that an automatic scale counts, among those that lead to `gradients`.
  ir::Values tracked(const ir::Values& gradients) const;
  /// Numbers of elements, as float64 scalars. They add up over micro-batches.
  struct Counts {
    ir::Value not_finite, upper, tracked;
  };
  /// Those of `results` that are not finite, and with `counts` the histogram of `tracked`.
  Counts count(const ir::Values& tracked, const ir::Values& results, bool counts) const;
  /// Updates the scale, and returns whether all was finite.
  ir::Value finish(const Counts& found, bool counts) const;

  /// Raises if too many steps in a row were skipped.
  void record(bool applied);

  int64_t skipped = 0, skipped_in_a_row = 0;

 private:
  bool active_;
  std::optional<AutoLossScale> automatic_;
  double initial_ = 1;
  Tensor factor_ = Tensor::scalar(DType::Float32, 1);
  ir::Value factor_value_, scale_value_;  // In the graph that is being built.
};

}  // namespace onnxgrad
