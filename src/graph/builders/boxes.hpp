// Recognises constant gather and scatter indices that are evenly spaced, and so describe a strided
// slice (a Box). Exporters write `x[:, a:b] = y` that way.
#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Rewrites constant indices as a broadcast along the axes on which they repeat, since an exporter
/// may have constant-folded their Expand.
Value with_known_repeats(Value indices);

struct Box {
  Region region;
  Shape shape;
};

/// The slice that `coordinates` (one tensor for each leading axis of `data`) select, if they list
/// its elements in row-major order. They all have one shape, and are within range.
std::optional<Box> box_of(Value data, const Values& coordinates);

/// `base`, with `piece` in place of a box. Absent if the rest would be cut into too many slices.
Value with_box(Value base, const Box& box, Value piece);

}  // namespace onnxgrad::ir
