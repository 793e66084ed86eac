// Raw columns, such as one in thousands beside one in tenths, train badly. So does a target that
// lies far from 0.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Adds scaling to the model where that helps, and says what it did, or nothing. A model that
/// already works on the raw numbers keeps its results.
std::string standardize(Trainer::State& state, const data::Loader& loader,
                        const data::Wanted& wanted);

}  // namespace onnxgrad
