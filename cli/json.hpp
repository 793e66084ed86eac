// Printing JSON.
#pragma once

#include <cstdio>
#include <nlohmann/json.hpp>

namespace onnxgrad::cli {

using Json = nlohmann::ordered_json;

/// Names in a file need not be UTF-8, and as ASCII they do nothing to a terminal.
inline std::string to_text(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

inline void print(const Json& json) { std::puts(to_text(json).c_str()); }

}  // namespace onnxgrad::cli
