// Softmax, cross-entropy and norms.
#include "graph/builders/normalizing.hpp"

#include "core/fail.hpp"
#include "graph/builders/elementwise.hpp"
#include "graph/builders/indexing.hpp"
#include "graph/builders/reductions.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {
namespace {

void require_float(Value x) {
  if (!is_float(x.dtype())) fail("it takes floats, but got {}", x.dtype());
}

Value along_axis(Op op, Value x, int axis) {
  require_float(x);
  x = move_axis(x, axis, -1);
  return move_axis(x.graph().add(op, {x}, {x.type()}), -1, axis);
}

Value below_maximum(Value x) { return x - stop_gradient(reduce(Combiner::Max, x, {x.rank() - 1})); }

}  // namespace

Value softmax(Value x, int axis) { return along_axis(Op::Softmax, x, axis); }
Value log_softmax(Value x, int axis) { return along_axis(Op::LogSoftmax, x, axis); }

Value softmax_or_zeros(Value x) {
  const Value hidden = equal(reduce(Combiner::Max, x, {x.rank() - 1}), -INFINITY);
  return select(hidden, 0, softmax(select(hidden, 0, x), -1));
}

Value softmax_definition(Value x) {
  const Value exponentials = exp(below_maximum(x));
  return exponentials / sum(exponentials, {x.rank() - 1});
}

Value log_softmax_definition(Value x) {
  const Value shifted = below_maximum(x);
  return shifted - log_sum_exp(shifted, {x.rank() - 1});
}

ClassLoss cross_entropy(Value logits, Value labels) {
  require_float(logits);
  const Type type{wide(logits.dtype()), labels.shape()};
  if (logits.size() == 0) return {full(logits.graph(), type, 0), full(logits.graph(), type, 0)};
  const Value loss = logits.graph().add(Op::CrossEntropy, {logits, labels}, {type, type});
  return {loss, loss.sibling(1)};
}

ClassLoss cross_entropy_definition(Value logits, Value labels) {
  const int last = logits.rank() - 1;
  logits = widen(logits);
  const Value chosen = gather_along(log_softmax_definition(logits), unsqueeze(labels, last), last);
  return {-squeeze(chosen, last), squeeze(log_sum_exp(logits, {last}), last)};
}

Normalized normalize(Value x, Value scale, Value bias, const Normalization& how) {
  require_float(x);
  Type statistics{wide(x.dtype()), x.shape()};
  for (const int axis : how.axes) statistics.shape[axis] = 1;
  const auto prepared = [&](Value given, double neutral) {
    if (!given) given = scalar(x.graph(), statistics.dtype, neutral);
    if (broadcast_shapes(given.shape(), x.shape()) != x.shape()) {
      fail("a scale or bias of shape {} does not fit the input {}", given.shape(), x.shape());
    }
    return with_rank(cast(given, statistics.dtype), x.rank());
  };
  const Value y = x.graph().add(Op::Norm, {x, prepared(scale, 1), prepared(bias, 0)},
                                {x.type(), statistics, statistics}, how);
  return {y, y.sibling(1), y.sibling(2)};
}

Normalized normalize_groups(Value x, Value scale, Value bias, int64_t groups, double epsilon) {
  if (groups < 1 || x.size(1) % groups != 0) {
    fail("num_groups is {}, which does not divide the {} channels", groups, x.size(1));
  }
  // Each channel's moments come first, so that every pass over `x` suits any order in memory.
  const Normalized channels = normalize(x, {}, {}, {axis_range(2, x.rank()), epsilon});
  const Value means = split_axis(channels.mean, 1, groups);
  const Value center = mean(means, {2});
  const Value variance =
      mean(split_axis(channels.variance, 1, groups) + square(means - center), {2});
  const auto per_channel = [&](Value each) {
    return join_axes(broadcast_to(each, means.shape()), 1);
  };
  const auto grouped = [&](Value given) {
    Shape own(means.rank(), 1);
    own[1] = groups;
    own[2] = given.size() == groups ? 1 : means.size(2);
    return cast(reshape(given, own), means.dtype());
  };
  const Value factor = per_channel(inverse_deviation(variance, epsilon) * grouped(scale));
  return {cast((widen(x) - per_channel(center)) * factor + per_channel(grouped(bias)), x.dtype()),
          center, variance};
}

Value inverse_deviation(Value variance, double epsilon) { return 1 / sqrt(variance + epsilon); }

bool scale_is_shared(Value scale, const Axes& axes) { return reduced_count(scale, axes) == 1; }

Normalized norm_definition(Value x, Value scale, Value bias, const Normalization& how) {
  const Value input = widen(x);
  scale = widen(scale);
  Value center, variance;
  if (!how.centered) {
    variance = mean(square(input), how.axes);
    center = full_like(variance, 0);
  } else if (input.dtype() == DType::Float64) {
    center = mean(input, how.axes);
    variance = mean(square(input - center), how.axes);
  } else {
    // One pass computes E[x] and E[x^2]. In float64, the cancellation in E[x^2] - E[x]^2 loses
    // nothing that float32 has.
    const Value exact = cast(input, DType::Float64);
    const Value first = mean(exact, how.axes);
    center = cast(first, input.dtype());
    variance = cast(relu(mean(square(exact), how.axes) - square(first)), input.dtype());
  }
  const Value inverse = inverse_deviation(variance, how.epsilon);
  const Value scaled = scale_is_shared(scale, how.axes) ? (input - center) * (inverse * scale)
                                                        : (input - center) * inverse * scale;
  return {scaled + widen(bias), center, variance};
}

}  // namespace onnxgrad::ir
