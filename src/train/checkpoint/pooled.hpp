// The state that is spread over replicas, as one process would have it.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

struct Pooled {
  std::vector<Tensors> optimizer_memory;
  Tensors sums;  // Empty unless an update is part way.
};

bool is_spread(const Trainer::State& state);
/// If it is spread, this meets, and only a replica that `keeps` it gets it.
Pooled pooled(const Trainer::State& state, bool keeps);

}  // namespace onnxgrad
