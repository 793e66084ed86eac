// Turns text that Windows programs save into UTF-8, with the system's converter.
#pragma once

#include <cstdint>
#include <string>

namespace onnxgrad {

/// UTF-16 starts with its byte order mark.
enum class Encoding : uint8_t { Utf16, Windows1252 };

std::string to_utf8(std::string_view bytes, Encoding encoding);

}  // namespace onnxgrad
