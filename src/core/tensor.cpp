// Making, viewing and copying tensors.
#include "onnxgrad/tensor.hpp"

#include <array>
#include <cstring>

#include "core/convert.hpp"
#include "core/device_copy.hpp"
#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "core/platform/memory.hpp"
#include "core/shape.hpp"

namespace onnxgrad {
namespace {

/// A one-dimensional strided sequence of elements.
struct Run {
  DType dtype;
  void* data;
  int64_t stride;

  void* at(int64_t index) const { return advance(data, index * stride, size_of(dtype)); }
};

template <class Via>
void convert_run(const Run& source, const Run& target, int64_t count) {
  std::array<Via, 256> values;
  for (int64_t done = 0; done < count; done += std::ssize(values)) {
    const int64_t chunk = std::min<int64_t>(count - done, std::ssize(values));
    load_elements(source.dtype, source.at(done), source.stride, chunk, values.data());
    store_elements(values.data(), chunk, target.dtype, target.at(done), target.stride);
  }
}

template <size_t kSize>
void move_run(const Run& source, const Run& target, int64_t count) {
  if (source.stride == 1 && target.stride == 1) {
    std::memmove(target.data, source.data, count * kSize);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(advance(target.data, i * target.stride, kSize),
                advance(source.data, i * source.stride, kSize), kSize);
  }
}

void copy_run(const Run& source, const Run& target, int64_t count) {
  if (source.dtype != target.dtype) {
    if (wide(source.dtype) == DType::Float32 && wide(target.dtype) == DType::Float32)
      return convert_run<float>(source, target, count);
    if (is_float(source.dtype) || is_float(target.dtype)) {
      return convert_run<double>(source, target, count);
    }
    return convert_run<int64_t>(source, target, count);
  }
  switch (size_of(source.dtype)) {
    case 1: return move_run<1>(source, target, count);
    case 2: return move_run<2>(source, target, count);
    case 4: return move_run<4>(source, target, count);
    default: return move_run<8>(source, target, count);
  }
}

void copy_axes(const Tensor& source, void* from, const Tensor& target, void* to,
               std::span<const int> axes) {
  const int64_t size = source.shape()[axes[0]];
  const Run reading{source.dtype(), from, source.strides()[axes[0]]};
  const Run writing{target.dtype(), to, target.strides()[axes[0]]};
  if (axes.size() == 1) return copy_run(reading, writing, size);
  for (int64_t i = 0; i < size; ++i) {
    copy_axes(source, reading.at(i), target, writing.at(i), axes.subspan(1));
  }
}

}  // namespace

Tensor::Tensor(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  check_shape(shape_);
  strides_ = row_major(shape_);
  std::shared_ptr<void> block = allocate(bytes());
  data_ = block.get();
  owner_ = std::move(block);
}

Tensor::Tensor(DType dtype, Shape shape, Strides strides, const void* data,
               std::shared_ptr<const void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      data_(const_cast<void*>(data)),
      owner_(std::move(owner)) {
  check_shape(shape_);
  if (strides_.size() != shape_.size()) {
    fail("the strides {} do not fit the shape {}", strides_, shape_);
  }
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  check_shape(shape);
  const std::shared_ptr<void> memory = allocate_zeros(element_count(shape) * size_of(dtype));
  Strides strides = row_major(shape);
  return {dtype, std::move(shape), std::move(strides), memory.get(), memory};
}

Tensor Tensor::scalar(DType dtype, double value) {
  Tensor result(dtype, {});
  store_elements(&value, 1, dtype, result.data(), 1);
  return result;
}

Tensor Tensor::from_elements(DType dtype, Shape shape, const void* elements, size_t count) {
  Tensor result(dtype, std::move(shape));
  if (static_cast<size_t>(result.size()) != count) {
    fail("{} values do not fill the shape {}", count, result.shape());
  }
  if (count != 0) std::memcpy(result.data(), elements, result.bytes());
  return result;
}

void Tensor::copy_elements(DType dtype, void* elements) const {
  Tensor(dtype, shape_, row_major(shape_), elements).copy_from(*this);
}

void* Tensor::elements() const {
  DeviceCopy::bring_home(*this, true);
  Pin::use(*this, false);
  return data_;
}

int64_t Tensor::size() const { return defined() ? element_count(shape_) : 0; }

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    if (shape_[axis] > 1 && strides_[axis] != expected) return size() == 0;
    expected *= shape_[axis];
  }
  return true;
}

Tensor Tensor::astype(DType dtype) const {
  Tensor result(dtype, shape_);
  result.copy_from(*this);
  return result;
}

Tensor Tensor::view(Shape shape, Strides strides, int64_t offset) const {
  return {dtype_, std::move(shape), std::move(strides), advance(data_, offset, size_of(dtype_)),
          owner_};
}

void Tensor::copy_from(const Tensor& source) const {
  if (!source.defined()) fail("cannot copy from a tensor that has no type");
  if (source.shape_ != shape_) fail("cannot copy the shape {} to {}", source.shape_, shape_);
  if (size() == 0) return;
  DeviceCopy::bring_home(source, false);
  DeviceCopy::bring_home(*this, true);
  Pin::use(source, false);
  Pin::use(*this, true);
  if (is_contiguous() && source.is_contiguous()) {
    return copy_run({source.dtype_, source.data_, 1}, {dtype_, data_, 1}, size());
  }
  Axes axes = memory_order(shape_, strides_);
  std::erase_if(axes, [&](int axis) { return shape_[axis] == 1; });
  copy_axes(source, source.data_, *this, data_, axes);
}

double Tensor::item() const {
  if (size() != 1) fail("one element is needed, but the shape is {}", shape_);
  DeviceCopy::bring_home(*this, false);
  Pin::use(*this, false);
  double value = 0;
  load_elements(dtype_, data_, 1, 1, &value);
  return value;
}

}  // namespace onnxgrad
