// The batch size for a run that is given none.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// It is 64, unless the samples are large, or with `suits_amount` few. Free memory has no part in
/// it.
int64_t choose_batch_size(Trainer::State& state, const data::Loader& loader, bool suits_amount);

}  // namespace onnxgrad
