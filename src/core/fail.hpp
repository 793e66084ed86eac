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

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<const Arguments&...> format,
                       const Arguments&... arguments) {
  throw Error(fmt::format(format, arguments...));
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
inline std::string quoted_list(const std::vector<std::string>& names) {
  constexpr size_t kMost = 8;
  std::string text = names.empty() ? "none" : "";
  for (size_t i = 0; i < names.size() && i < kMost; ++i) {
    text += fmt::format("{}\"{}\"", i == 0 ? "" : ", ", names[i]);
  }
  return names.size() > kMost ? fmt::format("{} and {} more", text, names.size() - kMost) : text;
}

}  // namespace onnxgrad
