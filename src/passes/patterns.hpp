// Recognising what exporters spell out.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// `log(x)`, which neither overflows nor loses small terms if `x` is a sum of exponentials.
Value raise_log(Value x);

/// `probabilities @ value` as attention, if `probabilities` is a softmax over a product. Else
/// absent.
Value raise_attention(Value probabilities, Value value);

}  // namespace onnxgrad::ir
