// An .npy header is a Python dict literal with the keys descr, fortran_order and shape.
#include "data/arrays/npy.hpp"

#include <charconv>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

/// NumPy's code without the byte order, such as "f4". Empty if it has none.
std::string code_of(DType dtype) {
  if (dtype == DType::Undefined || dtype >= DType::BFloat16) return "";
  return fmt::format("{}{}", name_of(dtype)[0], size_of(dtype));
}

std::string_view after_key(std::string_view text, std::string_view key) {
  const size_t start =
      text.find_first_not_of(' ', std::min(text.find(':', text.find(key)), text.size()) + 1);
  if (start == std::string_view::npos) fail("its header has no {}", key);
  return text.substr(start);
}

Shape parse_shape(std::string_view text) {
  const size_t close = text.find(')');
  if (text[0] != '(' || close == std::string_view::npos) fail("the shape in its header is damaged");
  Shape shape;
  for (const char *at = &text[1], *end = &text[close]; at != end;) {
    if (*at == ' ' || *at == ',' || *at == 'L') {
      ++at;
      continue;
    }
    const auto [next, error] = std::from_chars(at, end, shape.emplace_back());
    if (error != std::errc()) fail("the shape in its header is damaged");
    at = next;
  }
  check_shape(shape);
  return shape;
}

}  // namespace

NpyHeader parse_npy_header(std::string_view text) {
  const std::string_view type = after_key(text, "descr");
  NpyHeader header{"records", DType::Undefined, parse_shape(after_key(text, "shape")), false,
                   after_key(text, "fortran_order").starts_with("True")};
  if (type[0] == '[') return header;
  header.type = type.substr(1, type.find(type[0], 1) - 1);
  header.big_endian = header.type.starts_with('>');
  for (int number = 0; number <= static_cast<int>(DType::UInt64) && header.type.size() > 1;
       ++number) {
    if (code_of(dtype_numbered(number)) == header.type.substr(1))
      header.dtype = dtype_numbered(number);
  }
  return header;
}

std::string npy_preamble(DType dtype, const Shape& shape) {
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 size_of(dtype) == 1 ? '|' : '<', code_of(dtype),
                                 fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  const int64_t ahead = std::ssize(kNpyMagic) + 4;
  text.resize(round_up(ahead + std::ssize(text) + 1, 64) - ahead - 1, ' ');
  text += '\n';
  return fmt::format("{}\x01{}{}{}{}", kNpyMagic, '\0', static_cast<char>(text.size() % 256),
                     static_cast<char>(text.size() / 256), text);
}

}  // namespace onnxgrad::data
