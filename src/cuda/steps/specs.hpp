// From views to what the libraries are asked for. These functions are pure.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/source.hpp"

namespace onnxgrad::cuda {

/// What a library multiplies in, which holds both operands exactly.
struct Arithmetic {
  DType operands;
  bool tf32;
};
Arithmetic arithmetic_for(DType a, DType b, bool permits_tf32);

/// Nothing if cuBLASLt cannot take the view as it lies.
std::optional<MatmulSpec::Matrix> matrix_of(const View& view);

/// From ONNX's axes to [batch, positions..., channels], and to [taps..., channels, filters].
Axes image_order(size_t rank);
Axes weight_order(size_t rank);
/// The way back.
View image_as_onnx(const View& image);
View weight_as_onnx(const View& weight);
/// `operands` are in ONNX's order. Nothing if the window crops the image.
std::optional<ConvSpec> conv_spec(ir::Op pass, const ir::Window& window,
                                  const std::array<View, 3>& operands, bool tf32);

/// Nothing if cuDNN's attention cannot take the view as it lies.
std::optional<Operand> heads_of(const View& view);

}  // namespace onnxgrad::cuda
