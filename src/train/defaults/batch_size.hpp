// The batch size for a run that is given none.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Returns 64, or less if a sample's activations are large. With `suits_amount`, a small data set
/// also gets smaller batches. The machine's free memory plays no part.
int64_t choose_batch_size(Trainer::State& state, const data::Loader& loader, bool suits_amount);

}  // namespace onnxgrad
