// Refuses a run before its first step, if its largest batch could not fit into memory.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// The error names the least memory that would do, and a batch size that would.
void check_memory(Trainer::State& state, const data::Loader& training,
                  const std::optional<data::Loader>& validation);

}  // namespace onnxgrad
