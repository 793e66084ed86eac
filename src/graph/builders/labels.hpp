// Class labels with an ignore index and class weights, shared by ONNX's loss operators and the
// trainer's losses.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Labels {
  Value classes;  // int64, and 0 where ignored.
  Value valid;    // Not ignored.
  Value weights;  // Of each label's class, and 0 where ignored.

  /// Multiplies `losses` by the weights. An ignored label gives 0, even if its loss is NaN.
  Value weigh(Value losses) const;
};

/// Refuses a label that is neither a class nor `ignored`. `class_weights` may be absent.
Labels checked_labels(Value labels, int64_t classes, std::optional<int64_t> ignored,
                      Value class_weights, DType dtype);

}  // namespace onnxgrad::ir
