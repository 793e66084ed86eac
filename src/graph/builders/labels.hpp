// Class labels, as the losses inside a graph and those of a trainer both take them.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Labels {
  Value classes;  // int64, and 0 where ignored.
  Value valid;    // Not ignored.
  Value weights;  // Of each label's class, and 0 where ignored.

  /// `losses`, weighted. What an ignored label has there does not matter, even if it is NaN.
  Value weigh(Value losses) const;
};

/// Refuses a label that is neither a class nor `ignored`. `class_weights` may be absent.
Labels checked_labels(Value labels, int64_t classes, std::optional<int64_t> ignored,
                      Value class_weights, DType dtype);

}  // namespace onnxgrad::ir
