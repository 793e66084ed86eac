// Reading and writing runs of any float type as float32, with no copy where they are that already.
#pragma once

#include "core/convert.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// `count` elements of a view from `offset` on, and scratch that has room for them.
class FloatRun {
 public:
  FloatRun(const Simd& simd, const Frame& frame, const ir::View& view, Range run, float* scratch)
      : simd_(simd),
        dtype_(view.dtype),
        count_(run.count),
        stored_(advance(frame.at(view), run.first, size_of(dtype_))),
        floats_(dtype_ == DType::Float32 ? static_cast<float*>(stored_) : scratch) {}

  const float* read() const {
    if (floats_ != stored_) simd_.load_block(dtype_, stored_, {1, count_, 0, 1}, floats_, 0);
    return floats_;
  }
  /// Where to put new elements, before `write`.
  float* target() const { return floats_; }
  void write() const {
    if (floats_ != stored_) simd_.store_run(floats_, count_, dtype_, stored_);
  }

 private:
  const Simd& simd_;
  DType dtype_;
  int64_t count_;
  void* stored_;
  float* floats_;
};

}  // namespace onnxgrad::cpu
