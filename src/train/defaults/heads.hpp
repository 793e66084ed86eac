// Decides whether a model needs a new head (last layer) for its data, and which.
#pragma once

#include "onnxgrad/loss.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

struct HeadPlan {
  onnx::NewHead head;
  std::vector<std::string> classes;  // Empty unless the data names them.
  bool is_for_quantities = false;

  /// For the user.
  std::string note() const;
};

/// Returns nothing if the model's own head fits. `key` names the labels. Takes the model's mutex.
std::optional<HeadPlan> plan_head(Model::State& model, const Data& data, const std::string& key,
                                  uint64_t seed);

}  // namespace onnxgrad
