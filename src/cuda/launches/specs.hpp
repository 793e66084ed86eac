// Translates views to the specs that cuBLASLt and cuDNN are asked for. These functions are pure.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/source.hpp"

namespace onnxgrad::cuda {

/// The type that a library is to multiply in, chosen to hold both operands exactly.
struct Arithmetic {
  DType operands;
  bool tf32;
};
Arithmetic arithmetic_for(DType a, DType b, bool permits_tf32);

/// The view as a batch of matrices, or nothing if cuBLASLt cannot take it without a copy.
std::optional<MatmulSpec::Matrix> matrix_of(const View& view);

/// Permutations from ONNX's axes to an image's [batch, positions..., channels], and to a weight's
/// [taps..., channels, filters].
Axes image_order(size_t rank);
Axes weight_order(size_t rank);
/// The same memory, with the axes back in ONNX's order.
View image_as_onnx(const View& image);
View weight_as_onnx(const View& weight);
/// `operands` are in ONNX's axis order. Returns nothing if the window crops the image, which would
/// take negative padding. A 1-D convolution becomes 2-D.
std::optional<ConvSpec> conv_spec(ir::Op pass, const ir::Window& window,
                                  const std::array<View, 3>& operands, bool tf32);

/// The view as [batch, heads, positions, width], or nothing if cuDNN's attention cannot take it
/// without a copy.
std::optional<Operand> heads_of(const View& view);

}  // namespace onnxgrad::cuda
