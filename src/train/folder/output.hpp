// Writes a model as one file, or as a folder with the layout and the side files that it came with.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

// The caller of each holds the model's mutex.

/// Whether `path` stands for a folder: it ends in a slash, or the model came from a folder and it
/// does not end in ".onnx".
bool writes_folder(const Model::State& model, const std::filesystem::path& path);

/// Whether writing to `path` replaces the file that the model was loaded from.
bool replaces_model(const Model::State& model, const std::filesystem::path& path);

/// Refuses a path that `write_output` must not or cannot write, and changes no file. `graph` gives
/// what would be written, and is called only if the folder has several graphs.
void check_output(Model::State& model, const std::function<onnx::ModelProto()>& graph,
                  const std::filesystem::path& path);
/// `graph` is the model's own, or its form for inference.
void write_output(Model::State& model, const onnx::ModelProto& graph,
                  const std::filesystem::path& path);

}  // namespace onnxgrad
