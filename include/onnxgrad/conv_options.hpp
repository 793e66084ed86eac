// How convolutions may be computed.
#pragma once

#include <cstdint>
#include <string_view>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// A node overrides these with its attributes `__partials_type` and `__algorithm`.
struct ConvOptions {
  /// Half permits accumulating in float16, on a device where that is faster. The CPU ignores it.
  enum class Partials : uint8_t { Float, Half };
  /// Direct forbids Winograd's algorithm.
  enum class Algorithm : uint8_t { Auto, Direct };

  Partials partials = Partials::Float;
  Algorithm algorithm = Algorithm::Auto;

  /// "partials" is "float" or "half", and "algorithm" is "auto" or "direct".
  void set(std::string_view key, std::string_view value);
};

}  // namespace onnxgrad
#pragma GCC visibility pop
