// The parts of loss scaling that are graph code.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Which float16 gradients are counted, beside those that pass a Proxy.
enum class Tracking : uint8_t { All, Products, OnlyProxies };

/// The gradients to count, among those between `scale` and `gradients`. Refuses a step without a
/// float16 gradient, and a name in `listed` whose Proxy gets none.
Values tracked_gradients(Value scale, const Values& gradients, Tracking tracking,
                         const std::vector<std::string>& listed);

/// How many elements of `values` are not smaller in size than `limit`, as an int64. NaN is not.
Value count_large(Graph& graph, const Values& values, double limit);

/// Whether a scale should fall, given the counts in the two bins of the histogram.
Value is_too_high(Value lower, Value upper, double threshold);

}  // namespace onnxgrad::ir
