// The window grows to cover its neighbours', and each gets a copy of the weights among zeros.
#include "transforms/few_filters.hpp"

#include <algorithm>

#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

class Neighbours {
 public:
  /// `result` is an image that `window` makes.
  Neighbours(const Window& window, const Shape& result)
      : window_(window), joined_(window), result_(result), shape_(result) {
    constexpr int64_t kVector = 16, kFewestPositions = 4096;
    const int64_t filters = result.back(), taps = window.kernel.back();
    const int64_t stride = window.strides.back();
    if (element_count(result) < kFewestPositions * filters || window.dilations.back() != 1) return;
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

}  // namespace

Value with_neighbours_joined(const Node& pass, const Values& x) {
  Window window = pass.get<Window>();
  const Type& type = pass.types[0];
  if (window.direct || window.groups > 1 || is_compact(x[0].dtype()) || is_compact(x[1].dtype()))
    return {};
  if (pass.op == Op::ConvWeightGrad) {
    const Neighbours neighbours(window, x[1].shape());
    return neighbours.gains() ? neighbours.weight_gradient(x[0], x[1], type) : Value();
  }
  // With no stride, the data gradient is a convolution by the mirrored weights.
  const bool mirrors = pass.op == Op::ConvDataGrad;
  for (int axis = 0; mirrors && axis < window.rank(); ++axis) {
    if (window.strides[axis] > 1) return {};
    window.pads[axis] = window.extent(axis) - 1 - window.pads[axis];
  }
  const Neighbours neighbours(window, type.shape);
  if (!neighbours.gains()) return {};
  Value weight = mirrors ? transpose_matrix(x[1]) : x[1];
  for (int axis = 0; mirrors && axis < window.rank(); ++axis) weight = flip(weight, axis);
  return neighbours.convolve(x[0], weight, type.dtype);
}

}  // namespace onnxgrad::ir
