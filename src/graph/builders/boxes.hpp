// Constant indices that count evenly, and so mean a slice. Exporters spell `x[:, a:b] = y` that
// way.
#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Constant indices as a broadcast of their distinct ones. An exporter may have folded its Expand.
Value with_known_repeats(Value indices);

struct Box {
  Region region;
  Shape shape;
};

/// What `coordinates` pick from the first axes of `data`, if that is a slice in its own order.
/// They have one shape, and are within range.
std::optional<Box> box_of(Value data, const Values& coordinates);

/// `base`, with `piece` in place of a box. Absent if the rest would be cut into too many slices.
Value with_box(Value base, const Box& box, Value piece);

}  // namespace onnxgrad::ir
