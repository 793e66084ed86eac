// Builders that read and write by index, and the checks that protect them.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Fails the run, before any state is written, if an element is NaN or out of bounds.
/// In `message`, "{}" stands for that element.
void check_within(Value x, double lowest, double highest, const std::string& message);

/// Checks indices from a file or a batch against `size`, and counts negative ones from the end.
Value checked_indices(Value indices, int64_t size);

/// Replaces `axis` by the axes of `indices`, which are int64 and within range.
Value gather(Value data, Value indices, int axis);
/// The opposite of gather: `base`, with `updates` combined into it.
Value scatter(Value base, Value indices, Value updates, int axis, Combiner combiner);

/// An elementwise gather or scatter, reduced to a one-axis one: `rows` is the data with some axes
/// flattened into `axis`, and `positions` indexes that axis.
struct Table {
  Value rows, positions;
  int axis = 0;

  Value picked() const { return gather(rows, positions, axis); }
  Value with(Value base, Value updates, Combiner combiner) const {
    return scatter(base, positions, updates, axis, combiner);
  }
};

/// The Table for GatherElements and ScatterElements, where `indices` replaces each element's
/// coordinate along `axis`. Leading and trailing axes over which the indices are merely broadcast
/// are not flattened, so whole rows move at once.
Table table_along(Value data, Value indices, int axis);
/// Picks one element of `data` for each element of `indices`, which has the same rank.
Value gather_along(Value data, Value indices, int axis);

}  // namespace onnxgrad::ir
