// Conversions between types.
#include <numbers>

#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/quantized.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// Converts to float8e8m0, which holds only powers of two: the exponent plus 127, or 255 for NaN.
Value to_exponents(Value given, size_t round_mode, bool saturates) {
  const Value x = abs(cast(given, DType::Float64));
  const Value bounded = clamp(x, 0x1p-130, 0x1p130);
  const auto power = [](Value exponent) { return elementwise(ScalarOp::Pow, {2, exponent}); };
  const Value nearest = round(log(bounded) / std::numbers::ln2);
  const Value below = nearest - cast(power(nearest) > bounded, x.dtype());
  const Value share = bounded / power(below);
  const Value exponent =
      round_mode == 1 ? below : below + cast(round_mode == 0 ? share > 1 : share >= 1.5, x.dtype());
  const Value code = saturates ? clamp(exponent, -127, 127) + 127
                               : select(abs(exponent) > 127, 255, exponent + 127);
  return bit_cast(cast(select(is_nan(x), 255, code), DType::UInt8), DType::Float8E8M0);
}

Value converted(Node& node, DType dtype) {
  const Value x = node.input(0);
  const size_t round_mode = node.choice("round_mode", {"up", "down", "nearest"});
  const bool saturates = node.flag("saturate", true);
  if (dtype == DType::Float8E8M0 && x.dtype() != dtype)
    return to_exponents(x, round_mode, saturates);
  // ONNX leaves open what becomes of a float that is out of range. ONNX Runtime keeps its low bits.
  if (is_compact(dtype) && is_integer(dtype) && is_float(x.dtype()))
    return cast(cast(x, DType::Int64), dtype);
  return saturates && is_float8(dtype) ? saturating_cast(x, dtype) : unquantized(x, dtype);
}

/// Before version 6, the type is given by name.
DType target_of(Node& node) {
  const Attribute* given = node.proto().find("to");
  if (given == nullptr || given->texts.empty()) return node.dtype("to");
  std::string name = node.text("to", "");
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const DType dtype = dtype_named(name == "float"    ? "float32"
                                  : name == "double" ? "float64"
                                                     : name);
  if (dtype == DType::Undefined) fail("the element type, {}, is not supported", name);
  return dtype;
}

}  // namespace

void add_casts(Registry& registry) {
  registry.add("Cast", "m", [](Node& node) { return converted(node, target_of(node)); });
  registry.add("CastLike", "ms", [](Node& node) { return converted(node, node.input(1).dtype()); });
}

}  // namespace onnxgrad::onnx
