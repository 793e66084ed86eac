// Checking and weighing labels.
#include "graph/builders/labels.hpp"

#include "core/fail.hpp"
#include "graph/builders.hpp"

namespace onnxgrad::ir {

Value Labels::weigh(Value losses) const { return select(valid, losses * weights, 0); }

Labels checked_labels(Value labels, int64_t classes, std::optional<int64_t> ignored,
                      Value class_weights, DType dtype) {
  if (!is_integer(labels.dtype())) fail("the labels must be integers, but are {}", labels.dtype());
  labels = cast(labels, DType::Int64);
  const Value valid = ignored ? logical_not(equal(labels, static_cast<double>(*ignored)))
                              : full(labels.graph(), {DType::Bool, labels.shape()}, 1);
  labels = select(valid, labels, 0);
  check_within(labels, 0, static_cast<double>(classes - 1),
               fmt::format("the label {{}} is out of range for {} classes", classes));
  if (!class_weights) return {labels, valid, cast(valid, dtype)};
  if (class_weights.shape() != Shape{classes}) {
    fail("there are {} classes, but their weights have the shape {}", classes,
         class_weights.shape());
  }
  return {labels, valid, select(valid, gather(cast(class_weights, dtype), labels, 0), 0)};
}

}  // namespace onnxgrad::ir
