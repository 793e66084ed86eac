// Graphs as text, for dumps and for the compiler's own errors.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Such as `kernel=[3, 3] strides=[1, 1]`. It is empty if there are none.
std::string to_string(const Attributes& attributes);
/// One line, such as `%3 = Add(%1, %2): float32 [2, 3]`.
std::string to_string(const Node& node);
/// The nodes for which `shown` is set, each under a comment that names the ONNX node it serves.
std::string to_string(const Graph& graph, const std::vector<bool>& shown);

/// A comment line such as `# backward: node "/fc/Gemm" (Gemm)`.
std::string origin_comment(Phase phase, const std::shared_ptr<const std::string>& origin);
std::string_view name_of(Combiner combiner);

}  // namespace onnxgrad::ir
