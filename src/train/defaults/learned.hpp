// Telling from its values whether a weight has been trained.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

enum class Age : uint8_t { Fresh, Unknown, Learned };

/// Whether it has two axes of more than one element, as a layer's weight has.
bool is_layer_weight(const onnx::Weight& weight);
/// Of a layer's weight. A small one may show nothing.
Age age_of(const onnx::Weight& weight);
/// That of most of its layers, without a new head. Quantized ones count as learned.
Age age_of(const Model::State& model);
/// The root mean square, of an even choice of elements.
double typical_size(const onnx::Weight& weight);

}  // namespace onnxgrad
