// UTF-8 validation, escaping, normalization and trimming, for text from files or users.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxgrad {

bool is_utf8(std::string_view text);
/// Makes text safe for a terminal: control characters and invalid UTF-8 are escaped, as in \x1b.
std::string printable(std::string_view text);
/// In Unicode's form NFC, since macOS writes accents apart from their letters. What is not UTF-8
/// stays as it is.
std::string composed(std::string_view text);
/// Of ASCII letters, whatever the locale.
std::string lowercase(std::string_view text);
/// For comparing names whatever their case or width, in any script, and with or without a final
/// period.
std::string folded(std::string_view text);
/// Tensors hold no strings. Operators that only compare them get this 63-bit hash in their place.
/// "nan" is how scikit-learn spells a missing one, and so has the code of "".
int64_t text_code(std::string_view text);
/// Strips white space from both ends, including non-breaking spaces.
std::string_view trimmed(std::string_view text);
/// Whether `name` fits a shell's pattern, with `*`, `?`, `[a-z]`, `[!a-z]` and backslash escapes.
bool matches_glob(std::string_view pattern, std::string_view name);
/// Takes what comes before `separator` off the front of `text`, or all of it.
std::string take_until(std::string& text, char separator);

}  // namespace onnxgrad
