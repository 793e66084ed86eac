// Parses the convolution options "partials" and "algorithm" from text.
#include "onnxgrad/conv_options.hpp"

#include "core/fail.hpp"

namespace onnxgrad {

void ConvOptions::set(std::string_view key, std::string_view value) {
  const auto is_second = [&](std::string_view first, std::string_view second) {
    // Compare without case: PopART's files use both upper and lower case.
    const auto is = [&](std::string_view word) {
      return std::ranges::equal(value, word, {},
                                [](unsigned char letter) { return std::tolower(letter); });
    };
    if (!is(first) && !is(second))
      fail("the conv option {} must be \"{}\" or \"{}\", but is \"{}\"", key, first, second, value);
    return is(second);
  };
  if (key == "partials") {
    partials = is_second("float", "half") ? Partials::Half : Partials::Float;
  } else if (key == "algorithm") {
    algorithm = is_second("auto", "direct") ? Algorithm::Direct : Algorithm::Auto;
  } else {
    fail("there is no conv option \"{}\": the choices are \"partials\", \"algorithm\"", key);
  }
}

}  // namespace onnxgrad
