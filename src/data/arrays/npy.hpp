// The header of NumPy's .npy format.
#pragma once

#include "onnxgrad/tensor.hpp"

namespace onnxgrad::data {

struct NpyHeader {
  std::string type;  // As written, such as "<f4".
  DType dtype;       // Undefined if a tensor cannot hold it.
  Shape shape;
  bool big_endian, column_major;
};

/// `text` is the dictionary that follows the magic, the version and its length.
NpyHeader parse_npy_header(std::string_view text);
/// All that comes before the elements of a row-major array.
std::string npy_preamble(DType dtype, const Shape& shape);

constexpr std::string_view kNpyMagic = "\x93NUMPY";

}  // namespace onnxgrad::data
