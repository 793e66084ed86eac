// How types, numbers and addresses are spelled in generated code.
#include "cuda/source.hpp"

#include <bit>

#include "core/lane_types.hpp"
#include "core/narrow.hpp"

namespace onnxgrad::cuda {
namespace {

/// The struct of kernels/01_scalars.cuh that loads and stores this type.
std::string definition_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "Truth";
    case DType::Float16: return "Half";
    case DType::BFloat16: return "Brain";
    case DType::Float8E8M0: return "Exponent";
    default: break;
  }
  if (is_narrow(dtype)) {
    const NarrowFormat format = format_of(dtype);
    return fmt::format("Narrow<unsigned char, {}, {}, {}, {}, {}, {}>", format.mantissa_bits,
                       format.bias, format.sign, format.largest, format.nan, format.has_infinity);
  }
  if (is_compact(dtype)) {
    const int count = 1 << bits_of(dtype);
    return fmt::format("Small<{}, {}>", count - 1, is_unsigned(dtype) ? 0 : count / 2);
  }
  if (is_float(dtype)) return fmt::format("Plain<{0}, {0}>", lane_name(dtype));
  constexpr std::array kIntegers{"char", "short", "int", "long long"};
  return fmt::format("Plain<{} {}, {}>", is_unsigned(dtype) ? "unsigned" : "signed",
                     kIntegers[std::countr_zero(size_of(dtype))], lane_name(dtype));
}

}  // namespace

Word address_of(const View& view) {
  return {view.offset * static_cast<int64_t>(size_of(view.dtype)), view.buffer};
}

Inverse inverse_of(int64_t divisor) {
  const auto size = static_cast<uint64_t>(divisor);
  const auto shift = static_cast<int>(std::bit_width(size - 1));
  return {static_cast<uint32_t>(((std::bit_ceil(size) - size) << 32) / size + 1), shift};
}

View flattened(const View& view) {
  View flat = ir::coalesced(view, axis_range(0, static_cast<int>(view.shape.size())));
  flat.rounding = view.rounding;
  return flat;
}

std::string_view lane_name(DType dtype) {
  switch (lane_of(dtype)) {
    case DType::Float32: return "float";
    case DType::Float64: return "double";
    case DType::Int64: return "Int64";
    default: return "UInt64";
  }
}

std::string_view function_name(ir::Combiner combiner) {
  return std::array{"Add", "Max", "Min", "Mul", "Replace"}[static_cast<size_t>(combiner)];
}

std::string Source::word(const Word& added) {
  words_.push_back(added);
  return fmt::format("words.at[{}]", words_.size() - 1);
}

std::string Source::number(int64_t value) {
  reaches(value);
  return fmt::format("Index({})", word({value}));
}

std::string Source::real(double value) {
  return fmt::format("__longlong_as_double({})", word({std::bit_cast<int64_t>(value)}));
}

std::string Source::divisor(int64_t value) {
  const Inverse inverse = inverse_of(value);
  const std::string size = number(value);
  return fmt::format("Divisor{{{}, {}}}", size,
                     word({int64_t{inverse.multiplier} << 8 | inverse.shift}));
}

std::string Source::type(DType dtype) {
  types_.insert(dtype);
  return fmt::format("{}_type", dtype);
}

std::string Source::array(const View& view) {
  reaches(view.size());
  const std::string seen = type(view.seen_as());
  return fmt::format("Array<{}>{{{}}}",
                     view.rounding == DType::Undefined ? seen : "Rounding<" + seen + ">",
                     word(address_of(view)));
}

std::string Source::offset(const View& view, std::string_view index) {
  const View flat = flattened(view);
  reaches(flat.size());
  if (flat.shape.size() == 1 && flat.strides[0] == 0) return "0";
  if (flat.shape.size() == 1 && flat.strides[0] == 1) return std::string(index);
  const size_t first = words_.size();
  int64_t span = 0;
  for (size_t axis = 0; axis < flat.shape.size(); ++axis) {
    number(flat.strides[axis]);
    if (axis > 0) divisor(flat.shape[axis]);
    reaches(span += flat.shape[axis] * std::abs(flat.strides[axis]));
  }
  return fmt::format("offset_of<{}>(words.at + {}, {})", flat.shape.size(), first, index);
}

std::string Source::body() const {
  std::string text;
  for (const DType dtype : types_)
    text += fmt::format("using {}_type = {};\n", dtype, definition_of(dtype));
  return text + body_;
}

std::string Source::head(int64_t wide_from, size_t jobs) const {
  return fmt::format("using Index = {};\nconstexpr int kWords = {}, kJobs = {};\n",
                     largest_ < wide_from ? "int" : "long long", words_.size(), jobs);
}

}  // namespace onnxgrad::cuda
