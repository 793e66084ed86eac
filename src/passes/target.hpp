// What the passes may know of the device that they compile for. They are shared by all devices, and
// hold no tuning of their own that follows from one device's vectors, caches or kernels.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

struct Target {
  /// The lanes that a convolution's result should fill. One whose channels fill at most half of
  /// them is rewritten to have more (few_filters.cpp).
  int64_t vector_floats;

  /// A batch of at least `min_batch` matmuls becomes a fused multiply and sum if each has at most
  /// `max_volume` = M * N * K multiplications, or `max_vector_volume` if one of M, N and K is 1.
  /// A GEMM kernel would spend longer on packing each than on multiplying it.
  struct TinyMatmul {
    int64_t min_batch, max_volume, max_vector_volume;
  } tiny_matmul;

  /// An operand of at least `min_size` elements, whose innermost stride is at least `min_stride`,
  /// is first copied by a blocked transpose. Read in place, each element would cost a cache line.
  struct Strided {
    int64_t min_stride, min_size;
  } strided;

  /// A value of fewer elements stays in cache, so computing it in a prologue saves nothing.
  int64_t min_prologue_size;

  /// Whether the launch's kernel reads its first input about once, and can compute it on the fly.
  bool (*takes_prologue)(const Launch&);

  /// Whether it has a kernel for a QuantizedMatMul of that form.
  bool (*unpacks)(const Quantization&) = [](const Quantization& /*form*/) { return false; };

  /// Whether `view` is large and strided enough to be copied first. It must be coalesced.
  bool needs_transposing(const View& view) const {
    return view.buffer != kIotaBuffer && view.strides.back() >= strided.min_stride &&
           view.size() >= strided.min_size && !view.repeats();
  }
};

}  // namespace onnxgrad::ir
