// How a model expects its pixels to be scaled.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

/// Pixels from 0 to 1 become (pixel - mean) / deviation. One number may serve all channels.
struct PixelScale {
  std::vector<double> mean, deviation;
};

inline const PixelScale kUnit{{0}, {1}}, kSigned{{0.5}, {0.5}}, kBytes{{0}, {1.0 / 255}},
    kImageNet{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},
    kCenteredBytes{kImageNet.mean, kBytes.deviation}, kMnist{{0.1307}, {0.3081}};

/// For a folder of images and a model that remembers no scale, fills in the one that the graph's
/// first operators, its metadata or a file beside it shows. The caller holds the model's mutex.
void find_pixel_scale(const Model::State& model, const Data& data, data::Wanted& wanted);

/// For when `find_pixel_scale` has found none: tries the usual scales on a sample, and leaves the
/// best in `loader`. Returns whether it tried.
bool try_pixel_scales(Trainer::State& state, data::Loader& loader);

}  // namespace onnxgrad
