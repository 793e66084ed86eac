// Preprocessing metadata: what a model records in its ONNX metadata about how its training data was
// read, such as class names and pixel scale.
#pragma once

#include "data/samples.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// The metadata keys. Each value is a JSON list.
inline constexpr std::array kPreprocessingKeys{
    "class_names",    "column_names",  "image_size",      "image_mean", "image_std",
    "image_channels", "trained_task",  "image_fit",       "image_crop", "mask_values",
    "label_columns",  "series_window", "column_encodings"};

/// Reads the metadata. A value that is not a list of the expected type is ignored.
data::Preprocessing preprocessing_of(const onnx::ModelProto& model);
/// From the text of "column_encodings". Empty if that is damaged.
onnx::ColumnEncodings parse_encodings(const std::string& text);
/// Writes the metadata. An empty member leaves the model's entry as it is.
void remember(onnx::ModelProto& model, const data::Preprocessing& preprocessing);

/// Checks and records the user's class names, which are in the order of the outputs.
void name_classes(Model::State& model, const std::vector<std::string>& names);
/// Takes a classifier's names from its config.json, if it has none and those fit it.
void take_configured_classes(Model::State& model);

/// The number of elements for one sample in `output`, or by default in the first float output, if
/// that is fixed.
std::optional<int64_t> outputs_per_sample(const Model::State& model, const std::string& output);

}  // namespace onnxgrad
