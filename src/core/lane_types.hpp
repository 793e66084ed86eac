// The four types that kernels compute in, on any device: float32, float64, int64 and uint64. A
// value of another type is widened to its lane type when it is loaded, and narrowed when it is
// stored.
#pragma once

#include "onnxgrad/dtype.hpp"

namespace onnxgrad {

/// The type in which kernels compute values of `dtype`: float32 for bool and floats of up to 32
/// bits, and a 64-bit type for all others.
constexpr DType lane_of(DType dtype) {
  if (dtype == DType::Float32 || dtype == DType::Float64 || dtype == DType::UInt64) return dtype;
  const bool is_small = dtype == DType::Int4 || dtype == DType::UInt4 || dtype == DType::Int2 ||
                        dtype == DType::UInt2;
  return dtype <= DType::Int64 || dtype == DType::UInt32 || is_small ? DType::Int64
                                                                     : DType::Float32;
}

constexpr size_t lane_size(DType dtype) { return size_of(lane_of(dtype)); }

}  // namespace onnxgrad
