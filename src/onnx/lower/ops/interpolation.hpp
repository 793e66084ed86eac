// Cubic interpolation weights, as templates over both plain numbers and graph values.
#pragma once

namespace onnxgrad::onnx {

/// Keys' cubic convolution kernel with coefficient `a`: near_cubic for a distance of up to 1, and
/// far_cubic for one from 1 to 2.
template <class T>
T near_cubic(T distance, double a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}
template <class T>
T far_cubic(T distance, double a) {
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

}  // namespace onnxgrad::onnx
