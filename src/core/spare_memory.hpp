// How much more memory the process may take, and putting tensors where there is room.
#pragma once

#include <optional>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// The most that the process may hold. By default, it is what it holds and what is free.
using MaxMemory = std::optional<size_t>;

/// It is negative if the process holds more already.
int64_t spare_memory(MaxMemory max_memory);

/// Before `targets` are written: moves those that memory has no room for to scratch files.
void make_room_for(const std::vector<Tensor>& targets, MaxMemory max_memory);

/// A pageable copy with another type or layout, to replace `source`. It is made on demand if that
/// is.
Tensor converted_copy(const Tensor& source, DType dtype, const Strides& strides,
                      MaxMemory max_memory);

/// Such as "12MiB", rounded up, as an option takes it.
std::string as_mebibytes(int64_t bytes);

}  // namespace onnxgrad
