// Sliding windows, written out tap by tap where there is no kernel.
#include "graph/builders/windows.hpp"

#include "graph/builders/elementwise.hpp"
#include "graph/builders/indexing.hpp"
#include "graph/builders/reductions.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {
namespace {

/// The padding that makes an image of `from` just large enough for `to` window positions.
struct Padding {
  std::vector<int64_t> before{0}, after{0};

  Padding(const Window& window, const Shape& from, const Shape& to) {
    for (int axis = 0; axis < window.rank(); ++axis) {
      const int64_t needed = (to[axis] - 1) * window.strides[axis] + window.extent(axis);
      before.push_back(window.pads[axis]);
      after.push_back(needed - from[axis] - window.pads[axis]);
    }
    before.push_back(0);
    after.push_back(0);
  }
};

/// What one tap reads of a padded image.
Region tap_region(const Window& window, int64_t tap) {
  Region region = whole_region(window.rank() + 2);
  for (int axis = window.rank(); axis-- > 0; tap /= window.kernel[axis]) {
    region.starts[axis + 1] = tap % window.kernel[axis] * window.dilations[axis];
    region.steps[axis + 1] = window.strides[axis];
  }
  return region;
}

Value padded_for(Value image, const Window& window, const Shape& positions, double fill) {
  const Padding padding(window, positions_of(image), positions);
  return pad(image, padding.before, padding.after, scalar(image.graph(), image.dtype(), fill));
}

/// im2col: a copy of each window, as [batch, positions..., taps, channels].
Value all_windows(Value image, const Window& window, const Shape& positions, double fill) {
  Value x = padded_for(image, window, positions, fill);
  const int rank = window.rank();
  for (int axis = rank; axis-- > 0;) {
    const Value places =
        iota(x.graph(), {positions[axis], 1}) * static_cast<double>(window.strides[axis]) +
        iota(x.graph(), {window.kernel[axis]}) * static_cast<double>(window.dilations[axis]);
    x = move_axis(gather(x, places, axis + 1), axis + 2, rank + 1);
  }
  return join_axes(x, rank + 1, rank);
}

}  // namespace

Shape positions_of(Value image) { return {image.shape().begin() + 1, image.shape().end() - 1}; }

Shape image_shape(int64_t batch, const Shape& positions, int64_t channels) {
  Shape shape{batch};
  shape.insert(shape.end(), positions.begin(), positions.end());
  shape.push_back(channels);
  return shape;
}

bool has_window_kernel(DType dtype, const Window& window) {
  return wide(dtype) == DType::Float32 && window.rank() <= 3;
}

Values tap_views(Value image, const Window& window, const Shape& positions, double fill) {
  const Value padded = padded_for(image, window, positions, fill);
  const Shape shape = image_shape(image.size(0), positions, image.size(-1));
  Values views;
  for (int64_t tap = 0; tap < element_count(window.kernel); ++tap) {
    views.push_back(slice(padded, tap_region(window, tap), shape));
  }
  return views;
}

Value sum_tap_terms(const Values& terms, const Window& window, const Shape& positions) {
  const Value first = terms[0];
  Padding padding(window, positions, positions_of(first));
  Shape shape = image_shape(first.size(0), positions, first.size(-1));
  for (int axis = 0; axis < first.rank(); ++axis) {
    shape[axis] += padding.before[axis] + padding.after[axis];
    padding.before[axis] *= -1;
    padding.after[axis] *= -1;
  }
  const Value zero = scalar(first.graph(), first.dtype(), 0);
  Value total = zero;
  for (int64_t tap = 0; tap < std::ssize(terms); ++tap) {
    total = total + assemble(shape, zero, {terms[tap]}, {tap_region(window, tap)});
  }
  return pad(total, padding.before, padding.after, zero);
}

Maximum max_pool(Value image, const Window& window, const Shape& positions) {
  const Shape shape = image_shape(image.size(0), positions, image.size(-1));
  constexpr int64_t kMostTaps = 256;  // The kernel stores the argmax in a byte.
  const int64_t taps = element_count(window.kernel);
  if (has_window_kernel(image.dtype(), window) && taps <= kMostTaps && image.size() > 0) {
    const Value value = image.graph().add(Op::MaxPool, {image},
                                          {{image.dtype(), shape}, {DType::UInt8, shape}}, window);
    return {value, value.sibling(1)};
  }
  const double lowest = neutral_element(Combiner::Max, image.dtype());
  if (taps > kMostTaps && image.size() > 0 && element_count(shape) <= 4 * image.size() / taps) {
    const Value seen = all_windows(image, window, positions, lowest);
    const int axis = window.rank() + 1;
    const Value tap = arg_reduce(Combiner::Max, seen, axis, false);
    return {squeeze(gather_along(seen, tap, axis), axis), squeeze(tap, axis)};
  }
  const Values views = tap_views(image, window, positions, lowest);
  Maximum best{views[0], full(image.graph(), {DType::Int64, shape}, 0)};
  for (size_t tap = 1; tap < views.size(); ++tap) {
    const Value better = logical_or(views[tap] > best.value, is_nan(views[tap]));
    best = {select(better, views[tap], best.value),
            select(better, static_cast<double>(tap), best.tap)};
  }
  return best;
}

Value sum_pool(Value image, const Window& window, const Shape& positions) {
  const Type type{image.dtype(), image_shape(image.size(0), positions, image.size(-1))};
  if (has_window_kernel(image.dtype(), window) && image.size() > 0) {
    return image.graph().add(Op::SumPool, {image}, {type}, window);
  }
  Value total = full(image.graph(), type, 0);
  for (const Value seen : tap_views(image, window, positions, 0)) total = total + seen;
  return total;
}

}  // namespace onnxgrad::ir
