// Joins the two graphs that optimum writes for an encoder-decoder model, so that they train as one.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Starts the names of the encoder's tensors in the joined graph, but for its inputs.
constexpr std::string_view kEncoderPrefix = "encoder/";
/// The encoder's result.
constexpr const char* kEncoderOutput = "encoder_hidden_states";

/// The inputs are the encoder's, and then the decoder's as transformers names them, such as
/// `decoder_input_ids`. An embedding that both have is stored once, under the decoder's name.
ModelProto join_encoder_decoder(ModelProto encoder, ModelProto decoder);

}  // namespace onnxgrad::onnx
