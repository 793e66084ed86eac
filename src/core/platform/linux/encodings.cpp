// Through the C library's iconv.
#include "core/platform/encodings.hpp"

#include <iconv.h>

#include "core/fail.hpp"

namespace onnxgrad {

std::string to_utf8(std::string_view bytes, Encoding encoding) {
  std::string text(3 * bytes.size(), '\0');
  char *source = const_cast<char*>(bytes.data()), *target = text.data();
  size_t unread = bytes.size(), room = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding == Encoding::Utf16 ? "UTF-16" : "CP1252");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &source, &unread, &target, &room);
    iconv_close(converter);
  }
  if (unread > 0) fail("byte {} is not text: save the file as UTF-8", bytes.size() - unread + 1);
  text.resize(text.size() - room);
  return text;
}

}  // namespace onnxgrad
