// Which weights a trainer trains.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

using Patterns = std::vector<std::string>;

/// Whether something that goes by any of `names` is trainable and not frozen.
bool is_selected(const std::vector<std::string>& names, const Patterns& trainable,
                 const Patterns& frozen);

/// Refuses a pattern that matches nothing, and a choice that leaves nothing to train.
std::vector<const onnx::Weight*> select_weights(Model::State& model, const Patterns& trainable,
                                                const Patterns& frozen);

}  // namespace onnxgrad
