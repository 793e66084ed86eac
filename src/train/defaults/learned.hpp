// Guesses from a weight's values whether it is freshly initialised or trained. The default learning
// rates and preprocessing depend on that.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

enum class Age : uint8_t { Fresh, Unknown, Learned };

/// Whether it has two axes of more than one element, as a layer's weight has.
bool is_layer_weight(const onnx::Weight& weight);
/// `weight` must be a layer's weight. A small one may give Unknown.
Age age_of(const onnx::Weight& weight);
/// A vote among a sample of the model's layers, leaving out a new head. A mostly quantized model
/// counts as Learned.
Age age_of(const Model::State& model);
/// The root mean square of an evenly spaced sample of the elements.
double typical_size(const onnx::Weight& weight);

}  // namespace onnxgrad
