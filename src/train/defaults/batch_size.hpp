// The batch size for a run that is given none.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Estimates the bytes of activations that a step keeps for the largest sample. It is empty if the
/// model cannot take a batch of two.
std::optional<int64_t> activations_per_sample(Trainer::State& state, const data::Loader& loader);

/// Returns 64, or less if a sample's activations are large. With `suits_amount`, a small data set
/// also gets smaller batches. The machine's free memory plays no part.
int64_t choose_batch_size(Trainer::State& state, const data::Loader& loader, bool suits_amount);

}  // namespace onnxgrad
