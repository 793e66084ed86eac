// The window grows to cover its neighbours', and each gets a copy of the weights among zeros.
#include "transforms/few_filters.hpp"

#include <algorithm>

#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

constexpr int64_t kVector = 16, kFewestPositions = 4096;

class Neighbours {
 public:
  /// `result` is an image that `window` makes.
  Neighbours(const Window& window, const Shape& result)
      : window_(window), joined_(window), result_(result), shape_(result) {
    const int64_t filters = result.back(), taps = window.kernel.back();
    const int64_t stride = window.strides.back();
    if (window.dilations.back() != 1) return;
    for (int64_t count = 2; count * filters <= kVector; ++count) {
      const bool gains = 4 * (taps + (count - 1) * stride) <= 3 * taps * count;
      if (gains && result.end()[-2] % count == 0) count_ = count;
    }
    joined_.kernel.back() += (count_ - 1) * stride;
    joined_.strides.back() *= count_;
    shape_.end()[-2] /= count_;
    shape_.back() *= count_;
  }

  bool gains() const { return count_ > 1; }

  Value convolve(Value image, Value weight, DType dtype) const {
    Shape shape = weight.shape();
    shape[window_.rank() - 1] = joined_.kernel.back();
    shape.back() = shape_.back();
    const Value copies = assemble(shape, scalar(weight.graph(), weight.dtype(), 0),
                                  Values(count_, weight), places());
    return reshape(conv(image, copies, joined_, {shape_.begin() + 1, shape_.end() - 1}, dtype),
                   result_);
  }

  Value weight_gradient(Value image, Value gradient, const Type& type) const {
    const Value copies =
        conv_weight_grad(image, reshape(gradient, shape_), joined_, wide(type.dtype));
    Value total;
    for (const Region& place : places()) {
      const Value own = slice(copies, place, type.shape);
      total = total ? total + own : own;
    }
    return cast(total, type.dtype);
  }

 private:
  Regions places() const {
    Regions regions(count_, whole_region(window_.rank() + 2));
    for (int64_t i = 0; i < count_; ++i) {
      regions[i].starts[window_.rank() - 1] = i * window_.strides.back();
      regions[i].starts.back() = i * result_.back();
    }
    return regions;
  }

  Window window_, joined_;
  Shape result_, shape_;
  int64_t count_ = 1;
};

/// The data gradient is a convolution by the mirrored weights, with no stride. The positions within
/// one stride become its filters.
Value mirrored(Value gradient, Value weight, const Window& window, const Type& type) {
  const int rank = window.rank();
  const int64_t phases = element_count(window.strides);
  Window plain{{}, std::vector<int64_t>(rank, 1), window.dilations, {}};
  Shape positions, before;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t stride = window.strides[axis],
                  reach = window.extent(axis) - 1 - window.pads[axis];
    if (stride > 1 && (window.dilations[axis] > 1 || reach < 0)) return {};
    before.push_back(stride - 1 - reach % stride);
    plain.kernel.push_back(ceil_div(before[axis] + window.kernel[axis], stride));
    plain.pads.push_back(reach / stride);
    positions.push_back(ceil_div(type.shape[axis + 1], stride));
  }
  const Neighbours neighbours(plain,
                              image_shape(type.shape[0], positions, phases * type.shape.back()));
  if (phases == 1 && !neighbours.gains()) return {};
  weight = transpose_matrix(weight);
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t after =
        plain.kernel[axis] * window.strides[axis] - before[axis] - window.kernel[axis];
    weight = split_axis(pad_axis(flip(weight, axis), axis, before[axis], after), axis,
                        plain.kernel[axis]);
    weight = move_axis(flip(weight, axis + 1), axis + 1, -2);
  }
  weight = join_axes(weight, rank + 1, rank + 1);
  Value image = neighbours.gains() ? neighbours.convolve(gradient, weight, type.dtype)
                                   : conv(gradient, weight, plain, positions, type.dtype);
  for (int axis = 1; axis <= rank; ++axis) {
    image = move_axis(split_axis(image, -1, window.strides[axis - 1]), -2, axis + 1);
    image = slice(join_axes(image, axis), axis, 0, type.shape[axis]);
  }
  return image;
}

}  // namespace

Value with_neighbours_joined(const Node& pass, const Values& x) {
  const auto& window = pass.get<Window>();
  const Type& type = pass.types[0];
  const Shape& image = pass.op == Op::ConvWeightGrad ? x[1].shape() : type.shape;
  if (window.direct || window.groups > 1 || is_compact(x[0].dtype()) || is_compact(x[1].dtype()) ||
      element_count(image) < kFewestPositions * image.back()) {
    return {};
  }
  if (pass.op == Op::ConvDataGrad) {
    int64_t filters = image.back();
    for (const int64_t stride : window.strides) filters *= std::min(stride, kVector + 1);
    return filters <= kVector ? mirrored(x[0], x[1], window, type) : Value();
  }
  const Neighbours neighbours(window, image);
  if (!neighbours.gains()) return {};
  return pass.op == Op::Conv ? neighbours.convolve(x[0], x[1], type.dtype)
                             : neighbours.weight_gradient(x[0], x[1], type);
}

}  // namespace onnxgrad::ir
