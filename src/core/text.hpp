// Text that came from files or from people.
#pragma once

#include <string>
#include <string_view>

namespace onnxgrad {

bool is_utf8(std::string_view text);
/// UTF-8 that does nothing to a terminal: controls and stray bytes are spelled as in \x1b.
std::string printable(std::string_view text);
/// In Unicode's form NFC, since macOS writes accents apart from their letters. What is not UTF-8
/// stays as it is.
std::string composed(std::string_view text);
/// Of ASCII letters, whatever the locale.
std::string lowercase(std::string_view text);
/// Without spaces at either end, those that do not break included.
std::string_view trimmed(std::string_view text);
/// Takes what comes before `separator` off the front of `text`, or all of it.
std::string take_until(std::string& text, char separator);

}  // namespace onnxgrad
