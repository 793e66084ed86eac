// The text of one kernel, and the words that it is launched with.
#pragma once

#include <set>

#include "core/fail.hpp"
#include "passes/schedule/schedule.hpp"

namespace onnxgrad::cuda {

using ir::View;

/// Beside a frame's buffers, a view may lie in the kernel's scratch, or be the device's status.
constexpr int kScratchBuffer = -2, kStatusBuffer = -3;
inline View status_view() { return {kStatusBuffer, 0, DType::Int32, {1}, {1}}; }

/// A number, or an address so many bytes into a buffer.
struct Word {
  int64_t value;
  std::optional<int> buffer{};
};
Word address_of(const View& view);

/// For `x / divisor` as `(high 32 bits of x * multiplier + x) >> shift`, with both below 2^31.
struct Inverse {
  uint32_t multiplier;
  int shift;
};
Inverse inverse_of(int64_t divisor);

/// In row-major order, on as few axes as possible.
View flattened(const View& view);
/// The C++ type that a type is computed in.
std::string_view lane_name(DType dtype);
/// The function that combines two values.
std::string_view function_name(ir::Combiner combiner);

template <class Range>
std::string listed(const Range& items) {
  return fmt::format("{}", fmt::join(items, ", "));
}

/// Each function that returns text returns an expression.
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
  /// Starts at the view's first element, and reads as the view is seen.
  std::string array(const View& view);
  /// From `index` in row-major order to the element's distance from the first.
  std::string offset(const View& view, std::string_view index);
  /// Says how large an index can get.
  void reaches(int64_t value) { largest_ = std::max(largest_, std::abs(value)); }

  /// The function's body, and what precedes the prelude. Indices have 64 bits from `wide_from` on.
  std::string body() const;
  std::string head(int64_t wide_from) const;
  const std::vector<Word>& words() const { return words_; }

 private:
  std::string word(const Word& added);

  std::string body_;
  std::set<DType> types_;
  std::vector<Word> words_;
  int64_t largest_ = 0;
};

}  // namespace onnxgrad::cuda
