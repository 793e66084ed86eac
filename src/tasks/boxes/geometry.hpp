// Axis-aligned boxes on the host, and their overlap.
#pragma once

#include <algorithm>

#include "data/images/boxes.hpp"

namespace onnxgrad::boxes {

struct Edges {
  float left, top, right, bottom;

  static Edges of(const data::LabelBox& box) { return {box.left, box.top, box.right, box.bottom}; }
  float area() const { return std::max(right - left, 0.0F) * std::max(bottom - top, 0.0F); }
};

constexpr float kTinyArea = 1e-12F;

inline float intersection(Edges a, Edges b) {
  return Edges{std::max(a.left, b.left), std::max(a.top, b.top), std::min(a.right, b.right),
               std::min(a.bottom, b.bottom)}
      .area();
}

/// Intersection over union.
inline float iou(Edges a, Edges b) {
  const float both = intersection(a, b);
  return both / std::max(a.area() + b.area() - both, kTinyArea);
}

/// The IoU, less the share of the box around both that neither covers (Rezatofighi et al.,
/// "Generalized Intersection over Union", 2019).
inline float generalized_iou(Edges a, Edges b) {
  const float hull = Edges{std::min(a.left, b.left), std::min(a.top, b.top),
                           std::max(a.right, b.right), std::max(a.bottom, b.bottom)}
                         .area();
  return iou(a, b) -
         (hull - (a.area() + b.area() - intersection(a, b))) / std::max(hull, kTinyArea);
}

}  // namespace onnxgrad::boxes
