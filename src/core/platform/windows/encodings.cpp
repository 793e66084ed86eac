// Through Win32's converters, to and from its own UTF-16.
#include "core/platform/encodings.hpp"

#include <climits>

#include "core/fail.hpp"
#include "core/platform/windows/win32.hpp"

namespace onnxgrad {

std::string to_utf8(std::string_view bytes, Encoding encoding) {
  if (bytes.size() > INT_MAX / 3) fail("so large a file must be saved as UTF-8");
  const auto size = static_cast<int>(bytes.size());
  std::wstring wide;
  if (encoding == Encoding::Utf16) {
    const int high = bytes[0] == '\xfe' ? 0 : 1;
    const auto byte = [&](int at) { return static_cast<unsigned char>(bytes[at]); };
    for (int at = 2; at + 1 < size; at += 2)
      wide += static_cast<wchar_t>(byte(at + high) << 8 | byte(at + 1 - high));
    if (size % 2 != 0) fail("byte {} is not text: save the file as UTF-8", size);
  } else {
    wide.resize(size);
    MultiByteToWideChar(1252, 0, bytes.data(), size, wide.data(), size);
  }
  std::string text(3 * wide.size(), '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, WC_ERR_INVALID_CHARS, wide.data(),
                                  static_cast<int>(wide.size()), text.data(),
                                  static_cast<int>(text.size()), nullptr, nullptr));
  if (text.empty() && !wide.empty()) fail("it is not text: save the file as UTF-8");
  return text;
}

}  // namespace onnxgrad
