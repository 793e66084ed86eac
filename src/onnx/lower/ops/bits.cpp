// Operators on the bits of integers.
#include <bit>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// How Pack and Unpack combine a group of digits of base `radix` into one code of `width` bits.
struct Packing {
  explicit Packing(Node& node) {
    const bool by_bits = node.proto().find("bits") != nullptr;
    radix = by_bits ? int64_t{1} << std::clamp<int64_t>(node.integer("bits"), 0, 9)
                    : node.integer("radix");
    if (radix < 2 || radix > 256)
      fail("a code must have from 1 to 8 bits, or a radix from 2 to 256");
    const int64_t group = by_bits ? 1 : node.integer("group_size");
    int64_t limit = 1;
    while (std::ssize(places) < group && limit <= std::numeric_limits<int64_t>::max() / radix)
      places.push_back(std::exchange(limit, limit * radix));
    if (group < 1 || std::ssize(places) < group)
      fail("group_size is {}, which does not fit 63 bits", group);
    width = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(limit - 1)));
  }

  int64_t radix, width;
  Integers places;  // The place value of each digit: 1, radix, radix^2 and so on.
};

/// The last axis in rows of `length`, with zeros after its end.
Value in_rows(Value x, int64_t rows, int64_t length) {
  Shape shape = x.shape();
  shape.back() = rows;
  shape.push_back(length);
  return reshape(pad_axis(x, -1, 0, rows * length - x.size(-1)), shape);
}

Value sum_rows(Value x) { return squeeze(sum(x, {x.rank() - 1}), -1); }

/// Repacks words of `from` bits along the last axis into `count` words of `to` bits, lowest bit
/// first.
Value regrouped(Value words, int64_t from, int64_t to, int64_t count) {
  Graph& graph = words.graph();
  const Value bits = join_axes((unsqueeze(words, -1) >> count_up(graph, from)) & 1, -2);
  return sum_rows(in_rows(bits, count, to) << count_up(graph, to));
}

Value pack(Node& node) {
  const Packing how(node);
  const int axis = node.axis("axis", -1, node.input(0).rank());
  const Value digits = cast(move_axis(node.input(0), axis, -1), DType::Int64);
  check_within(digits, 0, static_cast<double>(how.radix - 1), "the code {} is out of range");
  const DType dtype = node.dtype("output_type", DType::UInt8);
  const int64_t groups = ceil_div(digits.size(-1), std::ssize(how.places));
  const Value codes =
      sum_rows(in_rows(digits, groups, std::ssize(how.places)) * node.constant(how.places));
  return move_axis(cast(regrouped(codes, how.width, bits_of(dtype),
                                  ceil_div(groups * how.width, bits_of(dtype))),
                        dtype),
                   -1, axis);
}

Value unpack(Node& node) {
  const Packing how(node);
  const int axis = node.axis("axis", -1, node.input(0).rank());
  const Value words = move_axis(node.input(0), axis, -1);
  const int64_t count = node.known_integer(1), bits = bits_of(words.dtype());
  check_shape({count});
  const int64_t groups = ceil_div(count, std::ssize(how.places));
  if (words.size(-1) != ceil_div(groups * how.width, bits))
    fail("{} words do not hold {} codes", words.size(-1), count);
  const Value codes = regrouped(cast(words, DType::Int64), bits, how.width, groups);
  check_within(codes / how.places.back(), 0, static_cast<double>(how.radix - 1),
               "the code {} is out of range");
  const Value digits = join_axes(unsqueeze(codes, -1) / node.constant(how.places) % how.radix, -2);
  return move_axis(cast(slice(digits, -1, 0, count), DType::UInt8), -1, axis);
}

Value bit_shift(Node& node) {
  if (node.proto().find("direction") == nullptr) fail("the attribute \"direction\" is missing");
  return node.choice("direction", {"LEFT", "RIGHT"}) == 0 ? node.input(0) << node.input(1)
                                                          : node.input(0) >> node.input(1);
}

}  // namespace

void add_bits(Registry& registry) {
  registry.add("BitwiseAnd", "s", [](Node& node) { return node.input(0) & node.input(1); });
  registry.add("BitwiseOr", "s", [](Node& node) { return node.input(0) | node.input(1); });
  registry.add("BitwiseXor", "s", [](Node& node) {
    return elementwise(ScalarOp::BitXor, {node.input(0), node.input(1)});
  });
  registry.add("BitwiseNot", "s", [](Node& node) {
    return elementwise(ScalarOp::BitXor, {node.input(0), -1});
  });
  registry.add("BitShift", "s", bit_shift);
  registry.add("BitCast", "s",
               [](Node& node) { return bit_cast(node.input(0), node.dtype("to")); });
  registry.add("Pack", "s", pack);
  registry.add("Unpack", "s", unpack);
}

}  // namespace onnxgrad::onnx
