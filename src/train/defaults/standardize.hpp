// Standardises input columns and regression targets as (x - mean) / deviation, with nodes inside
// the model. Columns of very different scales train badly, and so does a target that lies far from
// 0.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// For an untrained model of masks or boxes: one mean and deviation for all pixels of `input`.
/// Without norms, such a model learns its classes far more slowly from dim images. Returns whether
/// it did.
bool standardize_pixels(Trainer::State& state, const data::Loader& loader,
                        const std::string& input);
/// Adds scaling to the model where that helps. Returns words for what it scaled, or "". A model
/// that already works on the raw numbers keeps its results.
std::string standardize(Trainer::State& state, const data::Loader& loader,
                        const data::Wanted& wanted);

}  // namespace onnxgrad
