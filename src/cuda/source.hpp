// Builds the CUDA source of one generated kernel, along with its arguments. Sizes, strides and
// addresses are passed as 64-bit "words" instead of being written into the text, so that one
// compiled kernel serves many shapes.
#pragma once

#include <set>

#include "core/fail.hpp"
#include "passes/schedule/schedule.hpp"

namespace onnxgrad::cuda {

using ir::View;

/// Pseudo-buffers, besides those of a Frame: the plan's scratch, the device's status word, and a
/// set of its counters.
constexpr int kScratchBuffer = -2, kStatusBuffer = -3, kCounterBuffer = -4;
inline View counters_view() { return {kCounterBuffer, 0, DType::Int32, {1}, {1}}; }
inline View status_view() { return {kStatusBuffer, 0, DType::Int32, {1}, {1}}; }

/// One kernel argument: a number, or with `buffer`, the address `value` bytes into that buffer.
struct Word {
  int64_t value;
  std::optional<int> buffer{};
};
Word address_of(const View& view);

/// Magic numbers for division by multiplication. If `x` and the divisor are below 2^31, then `x /
/// divisor` is `(umulhi(x, multiplier) + x) >> shift`.
struct Inverse {
  uint32_t multiplier;
  int shift;
};
Inverse inverse_of(int64_t divisor);

/// The same elements in row-major order, with axes merged wherever the strides allow.
View flattened(const View& view);
/// The name of the C++ type in which kernels compute values of `dtype`.
std::string_view lane_name(DType dtype);
/// The name of the device function for a combiner, such as "Add".
std::string_view function_name(ir::Combiner combiner);

template <class Range>
std::string listed(const Range& items) {
  return fmt::format("{}", fmt::join(items, ", "));
}

/// `line` appends a statement. `number`, `real`, `divisor`, `array` and `offset` add the words that
/// they need, and return a CUDA expression that reads them.
class Source {
 public:
  template <class... Arguments>
  void line(fmt::format_string<const Arguments&...> format, const Arguments&... arguments) {
    body_.append(fmt::vformat(format, fmt::make_format_args(arguments...))).push_back('\n');
  }

  std::string number(int64_t value);
  std::string real(double value);
  std::string divisor(int64_t value);
  std::string type(DType dtype);
  /// An Array that starts at the view's first element. Its loads apply the view's `rounding`.
  std::string array(const View& view);
  /// The offset in elements, from the view's first, of the element at the row-major `index`.
  std::string offset(const View& view, std::string_view index);
  /// Records a value that index arithmetic can reach, to choose between 32-bit and 64-bit indices.
  void reaches(int64_t value) { largest_ = std::max(largest_, std::abs(value)); }

  /// `body` goes inside the kernel, and `head` before the prelude. Indices have 64 bits if a
  /// recorded value reaches `wide_from`.
  std::string body() const;
  std::string head(int64_t wide_from, size_t jobs) const;
  const std::vector<Word>& words() const { return words_; }

 private:
  std::string word(const Word& added);

  std::string body_;
  std::set<DType> types_;
  std::vector<Word> words_;
  int64_t largest_ = 0;
};

}  // namespace onnxgrad::cuda
