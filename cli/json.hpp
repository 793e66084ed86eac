// Printing JSON.
#pragma once

#include <cstdio>
#include <nlohmann/json.hpp>

namespace onnxgrad::cli {

using Json = nlohmann::ordered_json;

/// Escapes to ASCII, since names in a file need not be UTF-8, and must not control the terminal.
inline std::string to_text(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

inline void print(const Json& json) { std::puts(to_text(json).c_str()); }

}  // namespace onnxgrad::cli
