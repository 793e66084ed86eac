// What cuDNN's operations compute, by its manual.
#pragma once

#include "stand_in.hpp"

namespace stand_in {

struct Window {
  std::vector<int64_t> pads, strides, dilations;
};

/// Of image, weight and output, with axes in the order N, C, H, W, it makes the one at `written`.
void convolve(const Window& window, const std::vector<Strided>& tensors, int written, bool tf32);
/// From Q, K and V, it makes O.
void attend(const std::vector<Strided>& tensors, float scale);

}  // namespace stand_in
