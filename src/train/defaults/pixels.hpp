// How a model expects its images: the scale of their pixels, and how they are resized and cropped.
#pragma once

#include "data/images/image.hpp"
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

// The caller of these three holds the model's mutex.

/// Fills in what the model does not remember, from the graph's first operators, its metadata or a
/// file beside it.
void find_image_settings(const Model::State& model, const Dataset& dataset, data::Wanted& wanted);
/// For a config that bounds the shortest and the longest side, as DETR's does: the size for images
/// like that, which are at most doubled. It is empty for any other config.
std::vector<int64_t> size_within_config(const Model::State& model, data::ImageSize image);
/// Where no scale is known and there are no labels to try any on: gives a trained model the
/// likeliest. Returns whether it did.
bool take_likeliest_pixel_scale(const Model::State& model, data::Loader& loader);

/// For when `find_image_settings` has found no scale: tries the usual ones on a sample, and leaves
/// the best in `loader`. Returns whether it tried.
bool try_pixel_scales(Trainer::State& state, data::Loader& loader);

}  // namespace onnxgrad
