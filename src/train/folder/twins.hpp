// A folder may hold one model's weights in several graphs: an encoder, a decoder, and that
// decoder's twins with a key-value cache. Their exporter names the same weight differently in each,
// and may transpose it. So tensors are matched by the values that they had when the model was
// loaded.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

// The caller of each holds the model's mutex.

/// Notes the weights' values, right after loading, if the folder has several graphs.
void note_loaded_weights(Model::State& model);

/// Reads one of the folder's graphs again, and gives it the weights of `trained`, which is the
/// model's own graph with any adapters merged.
Model with_trained_weights(Model::State& model, const std::filesystem::path& file,
                           const onnx::ModelProto& trained);

}  // namespace onnxgrad
