// Host calls: operations such as sorting that have no form in other primitives, and so run as plain
// C++ on the CPU.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// One result, which has no gradient.
Value host_call(const Values& operands, const Type& type, HostKernel kernel, int batch_rank = 0);

/// The row-major positions of the true elements. A guard fixes how many there are.
Value true_positions(Value mask);

/// A partial argsort of `rows`, [..., n, width]: the indices of the first `count` rows in
/// lexicographic order. NaN is the largest, and the sort is stable.
Value sorted_order(Value rows, int64_t count, bool descending = false);

/// The same bits as another type.
Value bit_cast(Value x, DType dtype);

/// Of the matrices in the last two axes.
Value determinant(Value x);

}  // namespace onnxgrad::ir
