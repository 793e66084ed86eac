// What a file declares about an input or output.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "onnxgrad/dtype.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Unknown, a fixed size, or a name such as "batch".
using Dimension = std::variant<std::monostate, int64_t, std::string>;

struct ValueInfo {
  std::string name;
  DType dtype = DType::Undefined;  // Undefined if it is not declared, or not supported.
  std::optional<std::vector<Dimension>> shape;
  /// Among Tensors, the elements of a sequence are "name[0]", "name[1]" and so on. An empty
  /// sequence or optional has no entry.
  bool is_sequence = false, is_optional = false;
  bool is_text = false;  // It holds strings, which only a table can give it.
};

/// Such as "float32 [batch, 3, ?]".
std::string to_string(const ValueInfo& info);

}  // namespace onnxgrad
#pragma GCC visibility pop
