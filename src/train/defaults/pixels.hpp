// How a model expects its pixels to be scaled.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// For a folder of images and a model that remembers no scale, fills in the one that the graph's
/// first operators, its metadata or a file beside it shows. The caller holds the model's mutex.
void find_pixel_scale(const Model::State& model, const Data& data, data::Wanted& wanted);

/// Where that has found none, tries the usual ones on a sample, and leaves the best in `loader`.
/// Returns whether it tried.
bool try_pixel_scales(Trainer::State& state, data::Loader& loader);

}  // namespace onnxgrad
