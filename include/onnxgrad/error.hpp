// The exception that every failure of the library raises.
#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// The message names the file, node or tensor at fault, and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
