// An array in host memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "onnxgrad/dtype.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

using Shape = std::vector<int64_t>;
/// Distances between neighbours along each axis, in elements.
using Strides = std::vector<int64_t>;

/// A handle: copies share their elements. `clone` makes new ones.
class Tensor {
 public:
  Tensor() = default;
  /// Row-major, with elements that are not yet set.
  Tensor(DType dtype, Shape shape);
  /// Wraps memory without copying it. `owner`, if any, is kept as long as the tensor is.
  Tensor(DType dtype, Shape shape, Strides strides, const void* data,
         std::shared_ptr<const void> owner = nullptr);

  static Tensor zeros(DType dtype, Shape shape);
  static Tensor scalar(DType dtype, double value);
  /// Copies `values`, which are in row-major order.
  template <class T>
  static Tensor from(const Shape& shape, const std::vector<T>& values) {
    return from_elements(dtype_of<T>(), shape, values.data(), values.size());
  }

  bool defined() const { return dtype_ != DType::Undefined; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Strides& strides() const { return strides_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size() const;
  size_t bytes() const { return static_cast<size_t>(size()) * size_of(dtype_); }
  template <class T = void>
  T* data() const {
    return static_cast<T*>(elements());
  }

  /// Whether it is dense and row-major.
  bool is_contiguous() const;
  /// This tensor if it is contiguous, else a copy that is.
  Tensor contiguous() const { return is_contiguous() ? *this : clone(); }
  Tensor clone() const { return astype(dtype_); }
  /// A contiguous copy, converted as a C++ cast would.
  Tensor astype(DType dtype) const;
  /// Another view of the same memory, starting `offset` elements further.
  Tensor view(Shape shape, Strides strides, int64_t offset = 0) const;
  /// Overwrites the elements with those of `source`, which has the same shape.
  void copy_from(const Tensor& source) const;

  /// The one element of a tensor of size 1.
  double item() const;
  template <class T>
  [[gnu::visibility("hidden")]] std::vector<T> to_vector() const {
    std::vector<T> values(static_cast<size_t>(size()));
    copy_elements(dtype_of<T>(), values.data());
    return values;
  }

 private:
  friend class DeviceCopy;
  friend class Pageable;
  void* elements() const;
  static Tensor from_elements(DType dtype, Shape shape, const void* elements, size_t count);
  void copy_elements(DType dtype, void* elements) const;

  DType dtype_ = DType::Undefined;
  Shape shape_;
  Strides strides_;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

/// Tensors by name: a batch, a model's outputs, or gradients.
using Tensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace onnxgrad
#pragma GCC visibility pop
