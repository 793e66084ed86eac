// Raising errors, and adding to them the place where they happened.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <string_view>
#include <vector>

#include "onnxgrad/dtype.hpp"
#include "onnxgrad/error.hpp"

template <>
struct fmt::formatter<onnxgrad::DType> : fmt::formatter<fmt::string_view> {
  auto format(onnxgrad::DType dtype, fmt::format_context& context) const {
    return fmt::formatter<fmt::string_view>::format(onnxgrad::name_of(dtype), context);
  }
};

namespace onnxgrad {

/// The message is made printable, since it may quote any name from a file.
[[noreturn]] void raise_error(fmt::string_view format, fmt::format_args arguments);

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<const Arguments&...> format,
                       const Arguments&... arguments) {
  raise_error(format, fmt::make_format_args(arguments...));
}

/// Runs `work`, and puts `place` in front of any error that it raises.
template <class Work>
decltype(auto) within(std::string_view place, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

/// Names in quotes with commas between them, cut short if there are many.
std::string quoted_list(const std::vector<std::string>& names);
/// Such as `. Did you mean "logits"?`, to end a message, if one of `names` is close to `given`.
std::string did_you_mean(std::string_view given, const std::vector<std::string>& names);
/// The list, and then the suggestion.
std::string choices_for(std::string_view given, const std::vector<std::string>& names);

}  // namespace onnxgrad
