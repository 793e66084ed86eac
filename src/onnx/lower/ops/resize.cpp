// Resize and Upsample as separable interpolation: one axis at a time, as a weighted sum of gathers
// whose indices and weights are computed during lowering.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/interpolation.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

enum Interpolation : uint8_t { Nearest, Linear, Cubic };
enum Mapping : uint8_t { HalfPixel, Symmetric, PyTorch, Corners, Asymmetric, TensorFlow, Crop };
enum Rounding : uint8_t { PreferFloor, PreferCeil, Floor, Ceil };

struct Method {
  size_t interpolation, mapping = Asymmetric, rounding = Floor;
  bool antialias = false, excludes_outside = false;
  double cubic = -0.75, outside = 0;
};

/// The resizing of one axis, from `from` elements to `to`.
struct Stretch {
  int64_t from, to;
  double scale = 1, start = 0, end = 1;  // `start` and `end` are the crop's roi.

  /// The input coordinate of output `index`, under a coordinate_transformation_mode.
  double source_of(int64_t index, size_t mapping) const {
    const auto x = static_cast<double>(index), last = static_cast<double>(from - 1),
               steps = static_cast<double>(to - 1);
    const double centered = (x + 0.5) / scale - 0.5;
    switch (mapping) {
      case Symmetric:
        return centered + (static_cast<double>(from) - static_cast<double>(to) / scale) / 2;
      case PyTorch: return to > 1 ? centered : 0;
      case Corners: return to > 1 ? x * last / steps : 0;
      case Asymmetric: return x / scale;
      case TensorFlow: return (x + 0.5) / scale;
      case Crop:
        return start * last +
               (to > 1 ? x * (end - start) * last / steps : (end - start) * last / 2);
      default: return centered;
    }
  }
};

/// One tap of the interpolation filter: its source index and weight for each output position.
struct FixedTap {
  Integers sources;
  std::vector<double> weights;
};

/// Rounds a coordinate for nearest mode. Scales are float32, so ties are judged in float32 too.
double nearest(double position, size_t rounding) {
  const double x = static_cast<float>(position);
  const double shift = rounding >= Floor ? 0 : 0.5;
  return rounding == PreferFloor || rounding == Ceil ? std::ceil(x - shift) : std::floor(x + shift);
}

std::vector<FixedTap> taps_of(const Stretch& axis, const Method& method) {
  const double width = method.antialias ? 1 / std::min(axis.scale, 1.0) : 1;
  const double radius = static_cast<double>(method.interpolation) * width;
  std::vector<FixedTap> taps(
      method.interpolation == Nearest ? 1 : static_cast<size_t>(std::ceil(2 * radius)));
  const auto last = static_cast<double>(axis.from - 1);
  for (int64_t index = 0; index < axis.to; ++index) {
    const double x = axis.source_of(index, method.mapping);
    double place =
        method.interpolation == Nearest ? nearest(x, method.rounding) : std::floor(x - radius) + 1;
    double total = 0;
    for (FixedTap& tap : taps) {
      const double distance = std::abs(place - x) / width;
      double weight = method.interpolation == Linear ? std::max(1 - distance, 0.0)
                      : distance <= 1                ? near_cubic(distance, method.cubic)
                      : distance < 2                 ? far_cubic(distance, method.cubic)
                                                     : 0;
      if (method.excludes_outside && (place < 0 || place > last)) weight = 0;
      total += tap.weights.emplace_back(method.interpolation == Nearest ? 1 : weight);
      // A zero-weight tap reads the first tap's element, so that a neighbouring infinity cannot
      // give 0 * inf = NaN.
      const int64_t source = convert<int64_t>(std::clamp(place++, 0.0, last));
      tap.sources.push_back(weight == 0 && &tap != taps.data() ? taps[0].sources.back() : source);
    }
    for (FixedTap& tap : taps) tap.weights.back() /= total != 0 ? total : 1;
  }
  return taps;
}

Value read(Value x, int axis, const Integers& sources) {
  const int64_t count = std::ssize(sources), times = count / x.size(axis);
  int64_t index = 0;
  const bool repeats =
      count % x.size(axis) == 0 &&
      std::ranges::all_of(sources, [&](int64_t source) { return source == index++ / times; });
  return repeats ? repeat_each(x, axis, times)
                 : gather(x, x.graph().constant(Tensor::from({count}, sources)), axis);
}

Value resize_axis(Value x, int axis, const Stretch& stretch, const Method& method) {
  Shape shape(x.rank(), 1);
  shape[axis] = stretch.to;
  const auto along = [&](const std::vector<double>& numbers, DType dtype) {
    return x.graph().constant(Tensor::from(shape, numbers).astype(dtype));
  };
  Value total;
  for (const FixedTap& tap : taps_of(stretch, method)) {
    if (std::ranges::count(tap.weights, 0) == stretch.to && total) continue;
    Value term = read(x, axis, tap.sources);
    if (std::ranges::count(tap.weights, 1) < stretch.to)
      term = term * along(tap.weights, x.dtype());
    total = total ? total + term : term;
  }
  return total;
}

/// For tf_crop_and_resize: puts extrapolation_value where the source lies outside the input.
Value with_outside(Value x, int axis, const Stretch& stretch, const Method& method) {
  std::vector<uint8_t> inside;
  for (int64_t index = 0; index < stretch.to; ++index) {
    const double source = stretch.source_of(index, Crop);
    inside.push_back(source >= 0 && source <= static_cast<double>(stretch.from - 1) ? 1 : 0);
  }
  Shape shape(x.rank(), 1);
  shape[axis] = stretch.to;
  return select(x.graph().constant(Tensor::from(shape, inside).astype(DType::Bool)), x,
                method.outside);
}

Value resize(Value given, std::vector<Stretch> axes, const Method& method) {
  Shape shape;
  for (const Stretch& each : axes) shape.push_back(each.to);
  check_shape(shape);
  if (element_count(shape) == 0) return full(given.graph(), {given.dtype(), shape}, 0);
  if (given.size() == 0)
    fail("the input {} is empty, so it cannot become {}", given.shape(), shape);
  const bool rounds = !is_float(given.dtype()) && method.interpolation != Nearest;
  Value x = rounds                            ? cast(given, DType::Float64)
            : method.interpolation == Nearest ? given
                                              : widen(given);
  // Images are stored channels-last, so gather in that order to copy whole pixels.
  const bool is_image = x.rank() > 2 && axes[1].from == axes[1].to;
  if (is_image) {
    x = move_axis(x, 1, -1);
    std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  }
  for (int axis = x.rank(); axis-- > 0;) {
    const Stretch& own = axes[axis];
    if (own.from != own.to || own.scale != 1 || own.start != 0 || own.end != 1)
      x = resize_axis(x, axis, own, method);
  }
  for (int axis = 0; axis < x.rank() && method.mapping == Crop; ++axis)
    x = with_outside(x, axis, axes[axis], method);
  if (is_image) x = move_axis(x, -1, 1);
  if (!rounds) return cast(x, given.dtype());
  const auto bound = [&](double end) { return Tensor::scalar(given.dtype(), end).item(); };
  return cast(clamp(round(x), bound(-INFINITY), bound(INFINITY)), given.dtype());
}

std::vector<double> known_list(Node& node, size_t index) {
  return node.optional(index) ? node.graph().known(node.input(index)).to_vector<double>()
                              : std::vector<double>();
}

std::vector<Stretch> stretches(Value x, const Integers& axes, const std::vector<double>& scales) {
  std::vector<Stretch> all;
  for (const int64_t size : x.shape()) all.push_back({size, size});
  if (!scales.empty() && scales.size() != axes.size())
    fail("the scales {} must be one for each of {} axes", scales, axes.size());
  for (size_t i = 0; i < scales.size(); ++i) {
    Stretch& own = all[normalize_axis(axes[i], x.rank())];
    if (!(scales[i] > 0)) fail("the scales {} must be positive", scales);
    own.scale = scales[i];
    // In float32, as the scale is, so that 0.7 of 10 is 7.
    own.to = convert<int64_t>(static_cast<float>(own.scale) * static_cast<float>(own.from));
  }
  return all;
}

Integers all_axes(Value x) {
  Integers axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Value upsample(Node& node) {
  const Value x = node.input(0);
  std::vector<double> scales = node.optional(1) ? known_list(node, 1) : node.numbers("scales");
  if (node.opset() < 7 && scales.empty())
    scales = {1, 1, node.number("height_scale"), node.number("width_scale")};
  if (scales.empty()) fail("the scales are missing");
  return resize(x, stretches(x, all_axes(x), scales),
                {std::min<size_t>(node.choice("mode", {"nearest", "linear", "bilinear"}), Linear)});
}

void fit_sizes(Node& node, const Integers& axes, std::vector<Stretch>& all) {
  Shape sizes = node.known_integers(3);
  if (sizes.size() != axes.size())
    fail("the sizes {} must be one for each of {} axes", sizes, axes.size());
  check_shape(sizes);
  const size_t policy =
      node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<double> scales;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalize_axis(axes[i], static_cast<int>(all.size()));
    Stretch& own = all[axis];
    own.to = node.batch_axis(0) == axis ? own.from : sizes[i];
    scales.push_back(own.scale = static_cast<double>(own.to) /
                                 static_cast<double>(std::max<int64_t>(own.from, 1)));
  }
  for (size_t i = 0; i < axes.size() && policy != 0; ++i) {
    Stretch& own = all[normalize_axis(axes[i], static_cast<int>(all.size()))];
    own.scale = policy == 1 ? std::ranges::min(scales) : std::ranges::max(scales);
    own.to = convert<int64_t>(own.scale * static_cast<double>(own.from) + 0.5);
  }
}

Value resize_node(Node& node) {
  if (node.opset() < 11) return upsample(node);
  const Value x = node.input(0);
  const Method method{
      node.choice("mode", {"nearest", "linear", "cubic"}),
      node.choice("coordinate_transformation_mode",
                  {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                   "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
      node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
      node.flag("antialias"),
      node.flag("exclude_outside"),
      node.number("cubic_coeff_a", -0.75),
      node.number("extrapolation_value", 0)};
  node.attribute("keep_aspect_ratio_policy");
  const Integers axes = node.integers("axes").value_or(all_axes(x));
  const std::vector<double> scales = known_list(node, 2);
  std::vector<Stretch> all = stretches(x, axes, scales);
  if (scales.empty()) fit_sizes(node, axes, all);
  const std::vector<double> crop =
      method.mapping == Crop ? known_list(node, 1) : std::vector<double>();
  if (!crop.empty() && crop.size() != 2 * axes.size())
    fail("the roi {} must be two numbers for each of {} axes", crop, axes.size());
  for (size_t i = 0; 2 * i < crop.size(); ++i) {
    Stretch& own = all[normalize_axis(axes[i], x.rank())];
    own.start = crop[i];
    own.end = crop[axes.size() + i];
  }
  return resize(x, all, method);
}

}  // namespace

void add_resize(Registry& registry) {
  registry.add("Resize", "ds", resize_node);
  registry.add("Upsample", "ds", upsample);
}

}  // namespace onnxgrad::onnx
