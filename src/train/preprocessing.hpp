// What a model remembers, in its metadata, of how its training data was read.
#pragma once

#include "data/samples.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// Each is JSON.
inline constexpr std::array kPreprocessingKeys{"class_names", "column_names", "image_size",
                                               "image_mean",  "image_std",    "image_channels"};

/// What is there under those keys in another form is passed over.
data::Preprocessing preprocessing_of(const onnx::ModelProto& model);
/// Those that are empty leave what the model has.
void remember(onnx::ModelProto& model, const data::Preprocessing& preprocessing);

/// As the user gives them, in the order of the outputs.
void name_classes(Model::State& model, const std::vector<std::string>& names);

/// The numbers for one sample in `output`, or by default in the first float output, if that is
/// fixed.
std::optional<int64_t> outputs_per_sample(const Model::State& model, const std::string& output);

}  // namespace onnxgrad
