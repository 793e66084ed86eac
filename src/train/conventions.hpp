// What a model remembers, in its metadata, of how its training data was read.
#pragma once

#include "data/samples.hpp"
#include "onnx/proto.hpp"
#include "onnxgrad/losses.hpp"

namespace onnxgrad {

/// Each is JSON.
constexpr std::array kConventionKeys{"class_names", "column_names", "image_size", "image_mean",
                                     "image_std"};

/// What is there under those keys in another form is passed over.
data::Conventions conventions_of(const onnx::ModelProto& model);
/// Those that are empty leave what the model has.
void remember(onnx::ModelProto& model, const data::Conventions& conventions);

/// What the file declares for one sample of `output`, or by default of its first float output.
std::optional<int64_t> outputs_per_sample(const onnx::GraphProto& graph, const std::string& output);

}  // namespace onnxgrad
