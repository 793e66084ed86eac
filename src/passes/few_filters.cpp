// Images are NHWC, and weights are [taps..., channels / groups, filters]. Each rewrite fills the
// SIMD lanes with something else:
// - Neighbours: adjacent output positions.
// - mirrored: the positions within one stride (the phases) of a data gradient.
// - with_roles_exchanged and by_channels: the input channels.
#include "passes/few_filters.hpp"

#include <algorithm>

#include "graph/builders.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

constexpr int64_t kFewestPositions =
    4096;  // With fewer, the rewritten weights cost more than they save.

/// Computes `count_` adjacent outputs along the last spatial axis as one position with
/// count_ * filters channels. The joined window covers all of their windows, and its weight holds a
/// shifted copy of the original for each of them, padded with zeros.
class Neighbours {
 public:
  /// `result` is the shape of the convolution's output.
  Neighbours(const Window& window, const Shape& result, int64_t lanes)
      : window_(window), joined_(window), result_(result), shape_(result) {
    const int64_t filters = result.back(), taps = window.kernel.back();
    const int64_t stride = window.strides.back();
    if (window.dilations.back() != 1) return;
    for (int64_t count = 2; count * filters <= lanes; ++count) {
      // The joined window must have at most 3/4 of the taps of the separate ones.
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
  /// Where each copy of the weight lies within the joined weight.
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

/// Computes the data gradient as a forward convolution of stride 1 with flipped weights. Each phase
/// gets its own filters, and a depth-to-space shuffle then interleaves them. Absent if this does
/// not apply.
Value mirrored(Value gradient, Value weight, const Window& window, const Type& type,
               int64_t lanes) {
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
  const Neighbours neighbours(
      plain, image_shape(type.shape[0], positions, phases * type.shape.back()), lanes);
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

/// Whether phases * channels fills vectors that the channels alone would not, without many zeros in
/// the weights.
bool suits_mirroring(const Window& window, const Shape& image, int64_t lanes) {
  int64_t filters = image.back();
  bool is_covered = 4 * filters <= lanes;
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t stride = window.strides[axis];
    filters = std::min(filters * std::min(stride, lanes + 1), lanes + 1);
    is_covered = is_covered && stride <= std::min(window.kernel[axis], image[axis + 1]);
  }
  return is_covered || filters <= lanes;
}

/// Computes a weight gradient of stride 1 with the image and the output gradient swapped, so that
/// the lanes hold input channels. The result is then transposed, and its taps are flipped.
Value with_roles_exchanged(Value image, Value gradient, const Window& window, DType dtype,
                           int64_t lanes) {
  const int64_t channels = image.size(-1), filters = gradient.size(-1);
  if (2 * filters > lanes || channels < std::max(2 * filters, lanes / 2) ||
      image.size() / channels > 2 * gradient.size() / filters)
    return {};
  Window exchanged = window;
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.strides[axis] > 1) return {};
    exchanged.pads[axis] = window.extent(axis) - 1 - window.pads[axis];
  }
  Value weight = transpose_matrix(conv_weight_grad(gradient, image, exchanged, dtype));
  for (int axis = 0; axis < window.rank(); ++axis) weight = flip(weight, axis);
  return weight;
}

/// Rewrites a grouped convolution with one filter per group, or one of its gradients, as a
/// depthwise convolution followed by a sum over each group's channels.
Value by_channels(const Node& pass, const Values& x) {
  const Type& type = pass.types[0];
  const Shape& weight = pass.op == Op::ConvWeightGrad ? type.shape : x[1].shape();
  Window window = pass.get<Window>();
  const int64_t groups = window.groups, size = weight.end()[-2];
  if (size == 1 || weight.back() != groups) return {};
  window.groups *= size;
  const auto repeated = [&](Value g) { return repeat_each(g, g.rank() - 1, size); };
  if (pass.op == Op::ConvWeightGrad) {
    const Value all = conv_weight_grad(x[0], repeated(x[1]), window, type.dtype);
    return transpose_matrix(split_axis(squeeze(all, -2), -1, groups));
  }
  const Value spread = unsqueeze(join_axes(transpose_matrix(x[1]), window.rank()), window.rank());
  const Shape positions(type.shape.begin() + 1, type.shape.end() - 1);
  if (pass.op == Op::ConvDataGrad)
    return conv_data_grad(repeated(x[0]), spread, window, positions, type.dtype);
  const Value terms =
      split_axis(conv(x[0], spread, window, positions, wide(type.dtype)), -1, groups);
  return cast(squeeze(sum(terms, {terms.rank() - 1}), -1), type.dtype);
}

/// Absent if no rewrite would gain anything.
Value with_fuller_vectors(const Node& pass, const Values& x, int64_t lanes) {
  const auto& window = pass.get<Window>();
  const Type& type = pass.types[0];
  const Shape& image = pass.op == Op::ConvWeightGrad ? x[1].shape() : type.shape;
  if (window.direct || is_compact(x[0].dtype()) || is_compact(x[1].dtype())) return {};
  if (window.groups > 1) return by_channels(pass, x);
  if (element_count(image) < kFewestPositions * image.back()) return {};
  if (pass.op == Op::ConvDataGrad)
    return suits_mirroring(window, image, lanes) ? mirrored(x[0], x[1], window, type, lanes)
                                                 : Value();
  if (pass.op == Op::ConvWeightGrad) {
    if (const Value exchanged = with_roles_exchanged(x[0], x[1], window, type.dtype, lanes))
      return exchanged;
  }
  const Neighbours neighbours(window, image, lanes);
  if (!neighbours.gains()) return {};
  return pass.op == Op::Conv ? neighbours.convolve(x[0], x[1], type.dtype)
                             : neighbours.weight_gradient(x[0], x[1], type);
}

/// A quick test that spares most graphs a copy. Each rewrite needs an image or result with few
/// channels, or groups with one filter each.
bool may_gain(const Graph& graph, const Node& node, int64_t lanes) {
  if (!is_matmul_or_conv(node.op) || node.op == Op::MatMul) return false;
  const int64_t groups = node.get<Window>().groups;
  const Shape& weight =
      node.op == Op::ConvWeightGrad ? node.types[0].shape : graph.type(node.inputs[1]).shape;
  return groups > 1 ? weight.back() == groups && weight.end()[-2] > 1
                    : node.types[0].shape.back() <= lanes;
}

}  // namespace

std::unique_ptr<Graph> widen_few_filters(const Graph& graph, const Target& target) {
  const auto is_candidate = [&](const Node& node) {
    return may_gain(graph, node, target.vector_floats);
  };
  if (std::ranges::none_of(graph.nodes(), is_candidate)) return nullptr;
  return rewritten(graph, [&](const Node& node, const Values& operands) {
    const Value wider =
        is_candidate(node) ? with_fuller_vectors(node, operands, target.vector_floats) : Value();
    return wider ? Values{wider} : Values();
  });
}

}  // namespace onnxgrad::ir
