// Named arrays as samples. Large ones stay in their file, and each batch reads its rows.
#pragma once

#include "core/platform/files.hpp"
#include "data/samples.hpp"

namespace onnxgrad::data {

/// In bytes. A larger array stays in its file, or is unpacked to a temporary one.
constexpr size_t kLargestInMemory = size_t{128} << 20;

struct Arrays {
  /// Adds a row-major array that starts at `offset` in `file`.
  void add_stored(const std::string& name, DType dtype, const Shape& shape, size_t offset);
  /// A copy of the whole array in memory.
  Tensor whole(const std::string& name) const;
  /// Drops the pages of `unpacked` from the resident set.
  void release_pages() const;

  /// An array that stays in the file has only a type and a shape here.
  Tensors tensors;
  std::shared_ptr<const InputFile> file{};
  std::map<std::string, size_t> offsets{};  // In bytes, of the arrays that stay in the file.
  /// The anonymous temporary files that large arrays were unpacked to.
  std::vector<std::shared_ptr<const MappedFile>> unpacked{};
};

/// Those rows of an array in memory, along its first axis.
Tensor picked_rows(const Tensor& array, std::span<const int64_t> rows);
/// Only the arrays that are wanted are used.
Samples samples_of(Arrays given, const Wanted& wanted);

}  // namespace onnxgrad::data
