// Reads and writes contiguous elements of any float type as float32. Data that is float32 already
// is used in place, and other types are converted through scratch.
#pragma once

#include "core/convert.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// The elements `run` of a view. `scratch` must have room for that many floats, unless the view is
/// float32.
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
  /// Where to put new values. `write` then converts and stores them, if that is needed.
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
