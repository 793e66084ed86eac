// The weights of interpolation, on numbers and on values alike.
#pragma once

namespace onnxgrad::onnx {

/// Keys' cubic, for a distance of up to 1, and for one from 1 to 2.
template <class T>
T near_cubic(T distance, double a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}
template <class T>
T far_cubic(T distance, double a) {
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

}  // namespace onnxgrad::onnx
