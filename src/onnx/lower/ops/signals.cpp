// Fourier transforms, windows and mel filters.
#include <cmath>
#include <numbers>

#include "graph/builders/fourier.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// The DFT or its inverse, from [..., length, 1 or 2] to [..., frequencies, 2], or for a real
/// result [..., length, 1]. The last axis holds the real and imaginary parts.
Value transform(Value given, int64_t length, bool inverse, bool one_sided) {
  if (!is_float(given.dtype()) || given.rank() < 2 || given.size(-1) < 1 || given.size(-1) > 2)
    fail("the signal must be floats whose last axis has size 1 or 2, but is {} {}", given.dtype(),
         given.shape());
  if (length < 1 || length > kMaxElements) fail("the length is {}, but must be at least 1", length);
  // Bins that should cancel to zero keep the rounding error of the largest bin, so small inputs,
  // where it is cheap, use float64.
  const Value x = given.size() <= 1 << 14 ? cast(given, DType::Float64) : widen(given);
  const bool is_real_result = inverse && one_sided;
  const int64_t half = length / 2 + 1;
  const auto part = [&](int64_t index) {
    Value own = pad_axis(pick(x, -1, index), -1, 0, (is_real_result ? half : length) - x.size(-2));
    if (!is_real_result) return own;
    // In a one-sided spectrum, each bin but DC and Nyquist also stands for its conjugate.
    const Value frequency = iota_along(own, -1);
    return pad_axis(select(logical_and(frequency > 0, 2 * frequency < length), 2 * own, own), -1, 0,
                    length - half);
  };
  const Complex found = fourier_transform({part(0), x.size(-1) == 2 ? part(1) : Value()}, inverse);
  Value y = is_real_result ? unsqueeze(found.real, -1) : stack({found.real, found.imaginary}, -1);
  if (one_sided && !inverse) y = slice(y, -2, 0, half);
  return cast(inverse ? y / length : y, given.dtype());
}

Value dft(Node& node) {
  const Value x = node.input(0);
  const int axis = normalize_axis(
      node.optional(2) ? node.known_integer(2) : node.integer("axis", node.opset() < 20 ? 1 : -2),
      x.rank());
  if (axis == x.rank() - 1)
    fail("the last axis holds real and imaginary parts, so it cannot be transformed");
  const bool inverse = node.flag("inverse"), one_sided = node.flag("onesided");
  const int64_t length = node.optional(1)       ? node.known_integer(1)
                         : inverse && one_sided ? 2 * (x.size(axis) - 1)
                                                : x.size(axis);
  return move_axis(transform(move_axis(x, axis, -2), length, inverse, one_sided), -2, axis);
}

Value stft(Node& node) {
  const Value x = node.input(0).rank() == 2 ? unsqueeze(node.input(0), 2) : node.ranked(0, 3);
  const int64_t step = node.known_integer(1);
  const int64_t length = node.optional(3)   ? node.known_integer(3)
                         : node.optional(2) ? node.input(2).size()
                                            : x.size(1);
  if (step < 1 || length < 1 || length > x.size(1))
    fail("frames of {} in steps of {} do not fit a signal of {}", length, step, x.size(1));
  const Value places =
      count_up(x.graph(), (x.size(1) - length) / step + 1, DType::Int64, 1) * step +
      count_up(x.graph(), length);
  Value frames = gather(x, places, 1);
  if (node.optional(2)) frames = frames * unsqueeze(node.shaped(2, {length}), 1);
  return transform(frames, length, false, node.flag("onesided", true));
}

/// A cosine-sum window: w[n] = the sum over i of weights[i] * cos(2 pi i n / period).
Value window(Node& node, const std::vector<double>& weights) {
  const int64_t size = node.known_integer(0);
  check_shape({size});
  const auto period = static_cast<double>(node.flag("periodic", true) ? size : size - 1);
  const Value angle =
      count_up(node.graph(), size, DType::Float64) * (2 * std::numbers::pi / period);
  Value total = full_like(angle, 0);
  for (size_t i = 0; i < weights.size(); ++i) total = total + weights[i] * cos(angle * i);
  return cast(total, node.dtype("output_datatype", DType::Float32));
}

Value hamming_window(Node& node) {
  if (node.opset() < 29) return window(node, {25.0 / 46, -21.0 / 46});
  return window(node, {node.number("alpha", 0.54F), -node.number("beta", 0.46F)});
}

Value mel_weights(Node& node) {
  const int64_t bands = node.known_integer(0), length = node.known_integer(1);
  check_shape({bands, length});
  const auto mel = [&](size_t index) { return std::log1p(node.known_number(index) / 700); };
  const Value mels = mel(3) + count_up(node.graph(), bands + 2, DType::Float64) *
                                  ((mel(4) - mel(3)) / static_cast<double>(bands + 2));
  const Value edges = floor(700 * expm1(mels) * (length + 1) / node.known_number(2));
  const Value low = slice(edges, 0, 0, bands), middle = slice(edges, 0, 1, bands),
              high = slice(edges, 0, 2, bands);
  const Value bin = count_up(node.graph(), length / 2 + 1, DType::Float64, 1);
  const Value side = select(bin < middle, (bin - low) / maximum(middle - low, 1),
                            (high - bin) / maximum(high - middle, 1));
  return cast(select(equal(bin, middle), 1, relu(side)),
              node.dtype("output_datatype", DType::Float32));
}

}  // namespace

void add_signals(Registry& registry) {
  registry.add("DFT", "ds", dft);
  registry.add("STFT", "ds", stft);
  registry.add("HannWindow", "s", [](Node& node) { return window(node, {0.5, -0.5}); });
  registry.add("BlackmanWindow", "s", [](Node& node) { return window(node, {0.42, -0.5, 0.08}); });
  registry.add("HammingWindow", "s", hamming_window);
  registry.add("MelWeightMatrix", "s", mel_weights);
}

}  // namespace onnxgrad::onnx
