// Ends a call of `fit` that cannot learn: its gradients are always zero, or mostly not finite.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

/// The caller of each method holds the model's mutex.
class GradientWatch {
 public:
  explicit GradientWatch(Trainer::State& state);
  ~GradientWatch();
  GradientWatch(const GradientWatch&) = delete;
  GradientWatch& operator=(const GradientWatch&) = delete;

  void after_step(const Tensors& batch);
  /// A collective: every replica must call it.
  void after_epoch(bool is_last);

 private:
  void look_for_gradient();

  Trainer::State& state_;
  /// If the optimizer's state starts as zeros and holds only gradients, it shows whether there were
  /// any.
  bool state_shows_gradients_;
  /// A replica that holds a shard of the state may see none where another does. A trainer that has
  /// taken steps before is not judged again: it may have converged.
  bool has_seen_gradient_, has_any_replica_seen_one_;
  int64_t first_step_, first_nonfinite_, nonfinite_;
  Tensors faulty_batch_;
};

}  // namespace onnxgrad
