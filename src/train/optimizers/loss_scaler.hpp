// Loss scaling, which keeps float16 gradients in range: the scale's state, and its part of each
// step's graph. An automatic scale halves if too many tracked gradient elements are near overflow,
// or any result is not finite, and else doubles. A step that is not finite is skipped.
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
  /// Does nothing for a fixed scale, or if `scale` is NaN.
  void set_scale(double scale) const;
  /// The tensors whose gradients are tracked by name, which lowering marks with a Proxy node. It is
  /// absent unless the scale is automatic.
  std::optional<std::vector<std::string>> proxies() const;
  /// Whether the step that follows `steps` updates takes an overflow count of its gradients.
  bool counts_after(int64_t steps) const { return automatic_ && steps % automatic_->period == 0; }

  /// The scale as a float32 scalar. It comes first in each graph.
  ir::Value begin(ir::Graph& graph);
  /// The gradients that an automatic scale counts, among those that lead to `gradients`.
  ir::Values tracked(const ir::Values& gradients) const;
  /// Numbers of elements, as float64 scalars, which add up over micro-batches: those that are not
  /// finite, the tracked ones near overflow (`upper`), and all tracked ones.
  struct Counts {
    ir::Value not_finite, upper, tracked;
  };
  /// Counts the elements of `results` that are not finite and, if `counts` is set, those of
  /// `tracked` that are near overflow.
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
  Tensor factor_ = Tensor::scalar(DType::Float32, 1);  // The scale is initial_ * factor_.
  ir::Value factor_value_, scale_value_;               // In the graph that is being built.
};

}  // namespace onnxgrad
