// What plain C++ computes, because no other primitive can.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// One result, which has no gradient.
Value host_call(const Values& operands, const Type& type, HostKernel kernel, int batch_rank = 0);

/// The row-major positions of the true elements. A guard fixes how many there are.
Value true_positions(Value mask);

/// For `rows` of the shape [..., n, width], the numbers of the first `count` in lexicographic
/// order. NaN is the largest, and equal rows keep their order.
Value sorted_order(Value rows, int64_t count, bool descending = false);

/// The same bits as another type.
Value bit_cast(Value x, DType dtype);

/// Of the matrices in the last two axes.
Value determinant(Value x);

}  // namespace onnxgrad::ir
