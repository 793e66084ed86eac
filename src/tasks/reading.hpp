// Opens the data that only a task can read: texts, and images with any kind of labels.
#pragma once

#include "tasks/task.hpp"

namespace onnxgrad {

/// Whether the model would take the file for texts.
bool holds_texts(const Model::State& model, const Dataset& dataset);

}  // namespace onnxgrad
