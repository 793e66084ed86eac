// The head that a model needs for its data.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

struct HeadPlan {
  onnx::NewHead head;
  std::vector<std::string> classes;  // Empty unless the data names them.
};

/// Nothing if the model's own will do. `key` is that of the labels. It takes the model's mutex.
std::optional<HeadPlan> plan_head(Model::State& model, const Data& data, const std::string& key,
                                  uint64_t seed);

}  // namespace onnxgrad
