// CRC-32, for checksums that are stored.
#pragma once

#include <zlib.h>

#include <cstdint>
#include <string_view>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// `before` is the CRC of the bytes that come before these.
inline uint32_t crc_of(std::string_view bytes, uint32_t before = 0) {
  return bytes.empty()
             ? before
             : crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// Of the elements, in row-major order.
inline uint32_t crc_of(const Tensor& given, uint32_t before = 0) {
  const Tensor tensor = given.contiguous();
  return crc_of(std::string_view(tensor.data<char>(), tensor.bytes()), before);
}

}  // namespace onnxgrad
