// The graph-building side of automatic loss scaling for float16: choosing the gradients to watch,
// and counting their large elements. The counts form a histogram of two bins, from which
// train/optimizers/loss_scaler.cpp halves or doubles the scale.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Which float16 gradients are counted, besides those that pass through a Proxy node. Products
/// means the results of matmuls, convolutions and attention.
enum class Tracking : uint8_t { All, Products, OnlyProxies };

/// The values to count, among those on a path from the loss scale `scale` to `gradients`. Raises an
/// error if none is float16, or if the Proxy of a name in `listed` gets no float16 gradient.
Values tracked_gradients(Value scale, const Values& gradients, Tracking tracking,
                         const std::vector<std::string>& listed);

/// The number of elements x of `values` with |x| >= limit, as an int64. NaN counts too.
Value count_large(Graph& graph, const Values& values, double limit);

/// Whether the scale should fall: upper / (lower + upper) > threshold, for the two bins' counts.
Value is_too_high(Value lower, Value upper, double threshold);

}  // namespace onnxgrad::ir
