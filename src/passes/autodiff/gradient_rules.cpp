// The vector-Jacobian product of each primitive. Throughout, `x` is an operand, `y` the result, and
// `g` the result's gradient. At ties and non-differentiable points, the choices are PyTorch's.
#include "passes/autodiff/gradient_rules.hpp"

#include <numbers>

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "passes/autodiff/autodiff.hpp"

namespace onnxgrad::ir {
namespace {

/// g / divisor. In float32, a constant divisor becomes a multiplication by its reciprocal, since
/// that division would be a quarter of the cost of GELU's gradient.
Value divided(Value g, Value divisor) {
  const double inverse = 1 / uniform_value(divisor).value_or(NAN);
  const bool multiplies =
      g.dtype() == DType::Float32 && std::abs(inverse) > 1e-30 && std::abs(inverse) < 1e30;
  return multiplies ? g * inverse : g / divisor;
}

/// Whether `x` derives from a square, a power or an absolute value. The search visits only a few
/// nodes, and stops at the previous layer.
bool comes_from_squares(Value x) {
  constexpr size_t kMostVisited = 48;
  Values found{x};
  for (size_t next = 0; next < std::min(found.size(), kMostVisited); ++next) {
    const Node& node = found[next].node();
    if (node.is(ScalarOp::Pow) || node.is(ScalarOp::Abs) ||
        (node.is(ScalarOp::Mul) && node.inputs[0] == node.inputs[1]))
      return true;
    const auto is_weight = [&](ValueId id) {
      return unwidened({x.graph(), id}).node().op == Op::State;
    };
    if (node.op == Op::Conv || node.op == Op::Norm ||
        (node.op == Op::MatMul && std::ranges::any_of(node.inputs, is_weight)))
      continue;
    for (const ValueId id : node.inputs) found.emplace_back(x.graph(), id);
  }
  return false;
}

/// Exporters spell std, norms, distances and magnitudes as a root of summed powers. At zero,
/// PyTorch gives those the gradient 0, where the root alone has an infinite one.
Value root_gradient(Value root, Value gradient) {
  return comes_from_squares(root.operand(0)) ? select(equal(root, 0), 0, gradient) : gradient;
}

/// The gradient for operand `index` of the elementwise result `y`. Absent if it is zero.
Value scalar_gradient(Value y, int index, Value g) {
  const Value x = y.operand(index);
  const auto other = [&] { return y.operand(1 - index); };
  switch (y.node().get<ScalarOp>()) {
    case ScalarOp::Cast:
    case ScalarOp::Add: return g;
    case ScalarOp::Neg: return -g;
    case ScalarOp::Abs: return g * sign(x);
    case ScalarOp::Relu: return select(y <= 0, 0, g);
    case ScalarOp::Sqrt: return root_gradient(y, g * 0.5 / y);
    case ScalarOp::Exp: return g * y;
    case ScalarOp::Expm1: return g * (y + 1);
    case ScalarOp::Log: return g / x;
    case ScalarOp::Log1p: return g / (x + 1);
    case ScalarOp::Tanh: return g * (1 - y * y);
    case ScalarOp::Sigmoid: return g * (y * (1 - y));
    case ScalarOp::Erf: return g * (2 * std::numbers::inv_sqrtpi * exp(-(x * x)));
    case ScalarOp::Sin: return g * cos(x);
    case ScalarOp::Cos: return -(g * sin(x));
    case ScalarOp::Asin: return g / sqrt((1 - x) * (1 + x));
    case ScalarOp::Acos: return -g / sqrt((1 - x) * (1 + x));
    case ScalarOp::Atan: return g / (1 + x * x);
    case ScalarOp::Asinh: return g / sqrt(x * x + 1);
    case ScalarOp::Acosh: return g / sqrt((x - 1) * (x + 1));
    case ScalarOp::Sub: return index == 0 ? g : -g;
    case ScalarOp::Mul: return g * other();
    case ScalarOp::Div: return index == 0 ? divided(g, other()) : -(g / x * y);
    case ScalarOp::Remainder: return index == 0 ? g : g * round((y - other()) / x);
    case ScalarOp::Pow:
      if (index == 0) {
        const Value slope = select(equal(other(), 0), 0, g * other() * pow(x, other() - 1));
        return uniform_value(other()).value_or(1) < 1 ? root_gradient(y, slope) : slope;
      }
      return select(logical_and(equal(other(), 0), x >= 0), 0, g * y * log(other()));
    case ScalarOp::Max: return select(x < other(), 0, select(equal(x, other()), g * 0.5, g));
    case ScalarOp::Min: return select(x > other(), 0, select(equal(x, other()), g * 0.5, g));
    case ScalarOp::Clamp: {
      if (index == 0) return select(equal(x, y), g, 0);
      const Value to_high = maximum(y.operand(0), y.operand(1)) > y.operand(2);
      return index == 2 ? select(to_high, g, 0)
                        : select(logical_and(y.operand(0) < x, logical_not(to_high)), g, 0);
    }
    case ScalarOp::Select:
      return index == 1 ? select(y.operand(0), g, 0) : select(y.operand(0), 0, g);
    default: return {};
  }
}

Value is_zero(Value x) { return cast(equal(x, 0), x.dtype()); }
Value without_zeros(Value x) { return select(equal(x, 0), 1, x); }

/// The product of all factors but `x`, given how many factors are zero and the product of the
/// nonzero ones.
Value other_factors(Value x, Value zeros, Value product) {
  return select(zeros > is_zero(x), 0, product / without_zeros(x));
}

Value reduce_gradient(Value y, Value g) {
  const Value x = y.operand(0);
  const Axes axes = reduced_axes(x.shape(), y.shape());
  switch (y.node().get<Combiner>()) {
    case Combiner::Sum: return g;
    case Combiner::Product:
      return g * other_factors(x, sum(is_zero(x), axes),
                               reduce(Combiner::Product, without_zeros(x), axes));
    default: {
      const Value hit = equal(x, y);
      return select(hit, g / sum(cast(hit, g.dtype()), axes), 0);
    }
  }
}

void scatter_rule(const Backward& b, Value g) {
  const Along along = b.result.node().get<Along>();
  const Value base = b.operand(0);
  const Value updates = b.operand(2);
  const auto read = [&](Value x) { return gather(x, b.operand(1), along.axis); };
  const auto write = [&](Value into, Value x, Combiner combiner) {
    return scatter(into, b.operand(1), x, along.axis, combiner);
  };
  if (along.combiner == Combiner::Sum) {
    b.give(0, [&] { return g; });
    b.give(2, [&] { return read(g); });
  } else if (along.combiner == Combiner::Replace) {
    b.give(0, [&] { return write(g, full_like(updates, 0), Combiner::Replace); });
    b.give(2, [&] {
      // Of the updates that go to one place, only the last counts.
      const Value indices = b.operand(1);
      if (indices.size() == 1) return read(g);
      const Value own = iota(g.graph(), indices.shape());
      const Value last = scatter(full(g.graph(), {DType::Int64, {g.size(along.axis)}}, 0), indices,
                                 own, 0, Combiner::Replace);
      Shape shape(updates.rank(), 1);
      std::ranges::copy(indices.shape(), shape.begin() + along.axis);
      return select(reshape(equal(gather(last, indices, 0), own), shape), read(g), 0);
    });
  } else if (along.combiner == Combiner::Product) {
    const Value zeros = write(is_zero(base), is_zero(updates), Combiner::Sum);
    const Value product = write(without_zeros(base), without_zeros(updates), Combiner::Product);
    b.give(0, [&] { return g * other_factors(base, zeros, product); });
    b.give(2, [&] { return read(g) * other_factors(updates, read(zeros), read(product)); });
  } else {
    const Value base_hit = equal(base, b.result);
    const Value hit = equal(updates, read(b.result));
    const Value share = g / write(cast(base_hit, g.dtype()), cast(hit, g.dtype()), Combiner::Sum);
    b.give(0, [&] { return select(base_hit, share, 0); });
    b.give(2, [&] { return select(hit, read(share), 0); });
  }
}

void assemble_rule(const Backward& b, Value g) {
  const Regions& regions = b.result.node().get<Regions>();
  const auto count = static_cast<int>(regions.size());
  for (int i = 0; i < count; ++i) {
    b.give(i + 1, [&] { return slice(g, regions[i], b.operand(i + 1).shape()); });
  }
  b.give(0, [&] {
    Values holes;
    for (int i = 0; i < count; ++i) {
      holes.push_back(full(g.graph(), {DType::Bool, b.operand(i + 1).shape()}, 0));
    }
    const Value filled = assemble(g.shape(), scalar(g.graph(), DType::Bool, 1), holes, regions);
    return sum_all(select(filled, g, 0));
  });
}

void quantized_rule(const Backward& b, Value g) {
  const Value x = b.operand(0);
  const QuantizedWeight weight{b.operand(1), b.operand(2), b.operand(3)};
  const auto form = b.result.node().get<Quantization>();
  b.give(0, [&] {
    return quantized_matmul(g, weight, {form.bits, form.block, !form.is_backward});
  });
  const auto gradients = [&] {
    return quantization_gradients(
        form.is_backward ? matmul(transpose_matrix(x), g) : matmul(transpose_matrix(g), x), weight,
        form);
  };
  b.give(2, [&] { return gradients().first; });
  b.give(3, [&] { return gradients().second; });
}

// The rule for matmuls and convolutions. Operand 0's gradient comes first, because it reads the
// weight. The optimizer's update can then fuse into the kernel that computes the weight's gradient.
void dense_rule(const Backward& b, Value g) {
  const Node& node = b.result.node();
  const Value x = b.operand(0);
  const Value w = b.operand(1);
  const DType dx = gradient_type(x.dtype());
  const DType dw = gradient_type(w.dtype());
  if (node.op == Op::MatMul) {
    b.give(0, [&] { return matmul(g, transpose_matrix(w), dx); });
    b.give(1, [&] { return matmul(transpose_matrix(x), g, dw); });
    return;
  }
  const auto& window = node.get<Window>();
  if (node.op == Op::Conv) {
    b.give(0, [&] { return conv_data_grad(g, w, window, positions_of(x), dx); });
    b.give(1, [&] { return conv_weight_grad(x, g, window, dw); });
  } else if (node.op == Op::ConvDataGrad) {
    b.give(0, [&] { return conv(g, w, window, positions_of(x), dx); });
    b.give(1, [&] { return conv_weight_grad(g, x, window, dw); });
  } else {
    b.give(0, [&] { return conv_data_grad(w, g, window, positions_of(x), dx); });
    b.give(1, [&] { return conv(x, g, window, positions_of(w), dw); });
  }
}

Value pool_gradient(Value y, Value g) {
  const auto& window = y.node().get<Window>();
  const Value x = y.operand(0);
  switch (y.node().op) {
    case Op::MaxPool: return g.graph().add(Op::MaxPoolGrad, {g, y.sibling(1)}, {x.type()}, window);
    case Op::SumPool: return g.graph().add(Op::SumPoolGrad, {g}, {x.type()}, window);
    case Op::SumPoolGrad: return sum_pool(g, window, positions_of(x));
    default: {
      Value chosen = full_like(x, 0);
      double tap = 0;
      for (const Value seen : tap_views(g, window, positions_of(x), 0)) {
        chosen = select(equal(y.operand(1), tap++), seen, chosen);
      }
      return chosen;
    }
  }
}

/// (softmax(logits) - one_hot(label)) * g, plus softmax(logits) times the log-sum-exp's gradient.
Value cross_entropy_gradient(const Backward& b) {
  const Value logits = widen(b.operand(0));
  const auto per_row = [](Value x) { return unsqueeze(x, -1); };
  const Value probabilities = exp(logits - per_row(b.result.sibling(1)));
  Value total = full_like(logits, 0);
  if (b.gradients[0]) {
    // Floats compare faster, and hold indices up to 2^24 exactly.
    const DType index = logits.size(-1) <= 1 << 24 ? DType::Float32 : DType::Int64;
    const Value hot =
        equal(cast(iota_along(logits, -1), index), cast(per_row(b.operand(1)), index));
    total = (probabilities - cast(hot, logits.dtype())) * per_row(b.gradients[0]);
  }
  return b.gradients[1] ? total + probabilities * per_row(b.gradients[1]) : total;
}

/// With xhat = (x - mean) / sqrt(variance + epsilon) and h = g * scale,
///   dx = (h - mean(h) - xhat * mean(h * xhat)) / sqrt(variance + epsilon).
/// A norm that is not centered omits the terms `mean` and mean(h).
void norm_rule(const Backward& b) {
  const auto& how = b.result.node().get<Normalization>();
  const Value x = widen(b.operand(0));
  const Value scale = b.operand(1);
  const Value bias = b.operand(2);
  const double count = reduced_count(x, how.axes);
  const Value centered = how.centered ? x - b.result.sibling(1) : x;
  const Value inverse = inverse_deviation(b.result.sibling(2), how.epsilon);
  if (b.gradients[1] && how.centered) b.give(0, [&] { return b.gradients[1] / count; });
  if (b.gradients[2]) b.give(0, [&] { return centered * (b.gradients[2] * (2 / count)); });
  if (!b.gradients[0]) return;

  // A shared scale can stay outside the sums, which then serve all three gradients.
  const bool shared = scale_is_shared(scale, how.axes);
  const Value g = widen(b.gradients[0]);
  const Value h = shared ? g : g * scale;
  const auto moment = [&] { return sum(h * centered, how.axes) * inverse; };
  b.give(2, [&] {
    return sum_to(shared && scale_is_shared(bias, how.axes) ? sum(g, how.axes) : g, bias.shape());
  });
  b.give(1, [&] { return sum_to(shared ? moment() : g * (centered * inverse), scale.shape()); });
  b.give(0, [&] {
    const Value level = how.centered ? h - sum(h, how.axes) / count : h;
    return (level - centered * (moment() * inverse / count)) * (shared ? inverse * scale : inverse);
  });
}

/// RecurrenceGrad backpropagates through time to the gates. The recurrent weight's gradient is then
/// the sum over t of d_gates[t]^T h[t - 1], as matmuls.
void recurrence_rule(const Backward& b) {
  const Value all = b.result;
  const auto arriving = [&](int index) {
    return b.gradients[index] ? b.gradients[index] : full_like(all.sibling(index), 0);
  };
  const Value gates = all.graph().add(
      Op::RecurrenceGrad,
      {all.sibling(3), b.operand(1), all.sibling(2), b.operand(3), arriving(0), arriving(1)},
      {b.operand(0).type(), b.operand(2).type(), b.operand(3).type()}, all.node().attributes);
  b.give(0, [&] { return gates; });
  b.give(2, [&] { return gates.sibling(1); });
  b.give(3, [&] { return gates.sibling(2); });
  b.give(1, [&] {
    const auto rows = [](Value x) { return reshape(x, {x.size(0) * x.size(1), x.size(2)}); };
    const int64_t later = all.size(0) - 1;
    const Value fed = slice(gates, 2, 0, b.operand(1).size(0));
    const Value rest =
        matmul(transpose_matrix(rows(slice(fed, 0, 1, later))), rows(slice(all, 0, 0, later)));
    if (uniform_value(b.operand(2)) == 0) return rest;
    return matmul(transpose_matrix(pick(fed, 0, 0)), b.operand(2)) + rest;
  });
}

void attention_rule(const Backward& b, Value g) {
  Values operands;
  for (int i = 0; i < OutputGradient; ++i) operands.push_back(b.operand(i));
  operands.push_back(g);
  std::vector types{operands[Query].type(), operands[Key].type(), operands[ValueHeads].type()};
  if (b.wants(Bias)) types.push_back({DType::Float32, operands[Bias].shape()});
  const Value first = g.graph().add(Op::AttentionGrad, operands, types, b.result.node().attributes);
  for (const int index : {Query, Key, ValueHeads})
    b.give(index, [&] { return first.sibling(index); });
  b.give(Bias, [&] { return first.sibling(kBiasGradient); });
}

void host_rule(const Backward& b) {
  const Node& node = b.result.node();
  Values operands, results, arriving;
  for (int i = 0; i < std::ssize(node.inputs); ++i) operands.push_back(b.operand(i));
  for (int i = 0; i < std::ssize(node.types); ++i) {
    results.push_back(b.result.sibling(i));
    arriving.push_back(b.gradients[i] ? b.gradients[i] : full_like(results.back(), 0));
  }
  const Values gradients = within(node.origin ? *node.origin : "the graph", [&] {
    const HostGradient& rule = node.get<HostFunction>()->gradient;
    if (!rule) fail("its kernel has no gradient");
    return rule(operands, results, arriving);
  });
  for (int i = 0; i < std::ssize(gradients); ++i) b.give(i, [&] { return gradients[i]; });
}

/// For the primitives that have one operand with a gradient, which is the first.
Value first_gradient(const Backward& b, Value g) {
  const Value y = b.result;
  const Value x = b.operand(0);
  const Node& node = y.node();
  const Axes last{x.rank() - 1};
  switch (node.op) {
    case Op::Proxy: return proxy(g, node.get<Name>().text);
    case Op::Reshape: return reshape(g, x.shape());
    case Op::Transpose: return transpose(g, inverse(node.get<Axes>()));
    case Op::Broadcast: return sum_to(g, x.shape());
    case Op::Slice:
      return assemble(x.shape(), scalar(g.graph(), g.dtype(), 0), {g}, node.get<Regions>());
    case Op::Gather:
      return scatter(full(g.graph(), {g.dtype(), x.shape()}, 0), b.operand(1), g,
                     node.get<Along>().axis, Combiner::Sum);
    case Op::Reduce: return reduce_gradient(y, g);
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return pool_gradient(y, g);
    case Op::Softmax: {
      // A fully masked row is NaN. If the graph discards it, so that g is 0, the NaN must not leak
      // into the gradient.
      const Value shares = select(equal(g, 0), select(equal(y, y), widen(y), 0), widen(y));
      return (widen(g) - sum(widen(g) * shares, last)) * shares;
    }
    case Op::LogSoftmax: return widen(g) - exp(widen(y)) * sum(widen(g), last);
    case Op::CrossEntropy: return cross_entropy_gradient(b);
    default:
      fail("{}: {} has no gradient", node.origin ? *node.origin : "the graph", name_of(node.op));
  }
}

}  // namespace

void apply_gradient_rule(const Backward& b) {
  const Node& node = b.result.node();
  const Value g = b.gradients[0];
  switch (node.op) {
    case Op::StopGradient: return b.give(1, [&] { return g; });
    case Op::HostCall: return host_rule(b);
    case Op::Elementwise:
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        b.give(i, [&] { return scalar_gradient(b.result, i, g); });
      }
      return;
    case Op::Assemble: return assemble_rule(b, g);
    case Op::Scatter: return scatter_rule(b, g);
    case Op::MatMul:
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return dense_rule(b, g);
    case Op::QuantizedMatMul: return quantized_rule(b, g);
    case Op::Attention: return attention_rule(b, g);
    case Op::Norm: return norm_rule(b);
    case Op::Recurrence: return recurrence_rule(b);
    default: return b.give(0, [&] { return first_gradient(b, g); });
  }
}

}  // namespace onnxgrad::ir
