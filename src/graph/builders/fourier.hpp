// The discrete Fourier transform, as a mixed-radix FFT made of matmuls with small DFT matrices.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Complex {
  Value real, imaginary;  // The second may be absent.
};

/// Along the last axis. The inverse is not divided by the length.
Complex fourier_transform(const Complex& x, bool inverse);

}  // namespace onnxgrad::ir
