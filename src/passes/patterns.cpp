// Attention is matched backwards from its last matmul. Each `peel_` function strips one optional
// part, such as dropout or a scale, and returns the value before it.
#include "passes/patterns.hpp"

#include "graph/builders.hpp"
#include "passes/pipeline.hpp"

namespace onnxgrad::ir {
namespace {

bool is_same(Value a, Value b) { return a.id() == b.id(); }

/// The scalar that `x` repeats, or absent.
Value scalar_in(Value x) {
  x = unbroadcast(x);
  return x.size() == 1 ? reshape(x, {}) : Value();
}

/// Skips float casts, since bf16/fp16 models often compute the softmax in float32.
Value peel_casts(Value x) {
  while (x.node().is(ScalarOp::Cast) && is_float(x.operand(0).dtype()) &&
         wide(x.operand(0).dtype()) == wide(x.dtype()) && !is_compact(x.dtype())) {
    x = x.operand(0);
  }
  return x;
}

/// The batch axes of `x`: all but the last two. They cover both samples and heads.
Shape heads_of(Value x) { return {x.shape().begin(), x.shape().end() - 2}; }

/// The shape [heads..., rows, columns], with the last two sizes taken from `like`.
Shape matrices(Shape heads, Value like) {
  heads.insert(heads.end(), like.shape().end() - 2, like.shape().end());
  return heads;
}

/// Reshapes the batch axes of `x` to `heads`. A broadcast within the matrices stays a broadcast.
Value regrouped(Value x, const Shape& heads) {
  if (heads_of(x) == heads) return x;
  const Value distinct = unbroadcast(x);
  const bool is_shared = element_count(heads_of(distinct)) == 1;
  const Value moved = is_shared ? reshape(distinct, matrices({}, distinct))
                                : reshape(broadcast_to(distinct, matrices(heads_of(x), distinct)),
                                          matrices(heads, distinct));
  return broadcast_to(moved, matrices(heads, x));
}

/// Skips casts, and reshapes that only regroup the batch axes, like those around a batched matmul.
Value peel_moves(Value x) {
  x = peel_casts(x);
  const bool regroups = x.node().op == Op::Reshape && x.operand(0).rank() >= 2 &&
                        matrices({}, x) == matrices({}, x.operand(0));
  return regroups ? peel_moves(x.operand(0)) : x;
}

/// Matches `select(ratio <= random, x * (1 / (1 - ratio)), 0)`.
Value peel_dropout(Value x, AttentionInputs& found) {
  if (!x.node().is(ScalarOp::Select) || !x.operand(0).node().is(ScalarOp::LessEqual)) return x;
  const Value drawn = x.operand(0).operand(1);
  // Only Dropout draws numbers, so the rest of its form is known.
  if (!drawn.node().is(ScalarOp::Random) || !x.operand(1).node().is(ScalarOp::Mul)) return x;
  const Value ratio = scalar_in(x.operand(0).operand(0));
  const Value factor = scalar_in(x.operand(1).operand(1));
  if (!ratio || !factor || uniform_value(x.operand(2)) != 0 || !uniform_value(ratio) ||
      uniform_value(factor) != 1 / (1 - static_cast<float>(*uniform_value(ratio)))) {
    return x;
  }
  found.ratio = ratio;
  found.random_key = scalar_in(drawn.operand(0));
  return peel_moves(x.operand(1).operand(0));
}

/// Matches `select(is_nan(p), 0, p)`, which zeroes the rows in which all keys are masked.
Value peel_nan_guard(Value x, AttentionInputs& found) {
  if (!x.node().is(ScalarOp::Select) || uniform_value(x.operand(1)) != 0) return x;
  const Value probabilities = x.operand(2);
  if (!is_same(x.operand(0), is_nan(probabilities))) return x;
  found.scoring.zero_if_undefined = true;
  return peel_moves(probabilities);
}

/// Strips multiplications and divisions by constants, and accumulates them in `scale`.
Value peel_scale(Value x, double& scale, Value (*peel)(Value) = peel_casts) {
  for (;;) {
    x = peel(x);
    const bool divides = x.node().is(ScalarOp::Div);
    if (!divides && !x.node().is(ScalarOp::Mul)) return x;
    const int side = !divides && uniform_value(x.operand(0)) ? 0 : 1;
    const std::optional<double> number = uniform_value(x.operand(side));
    if (!number || *number == 0) return x;
    scale = divides ? scale / *number : scale * *number;
    x = x.operand(1 - side);
  }
}

/// {A, B} such that x = A @ B, if `x` is a matmul, or a transpose or reshape of one. Otherwise both
/// are absent.
std::array<Value, 2> factors_of(Value x) {
  const bool is_moved = x.node().op == Op::Transpose || x.node().op == Op::Reshape;
  const Value product = is_moved ? x.operand(0) : x;
  if (product.node().op != Op::MatMul || product.dtype() != product.operand(0).dtype()) return {};
  if (!is_moved) return {x.operand(0), x.operand(1)};
  if (x.node().op == Op::Reshape) {
    // All heads share their keys. With few queries per head, the single tall GEMM is faster.
    constexpr int64_t kFewestQueries = 32;
    if (product.rank() != 2 || product.size(1) != x.size(-1) || x.size(-2) < kFewestQueries)
      return {};
    Shape rows = x.shape();
    rows.back() = product.operand(0).size(1);
    return {reshape(product.operand(0), rows),
            broadcast_to(product.operand(1), matrices(heads_of(x), product.operand(1)))};
  }
  const Axes order = x.node().get<Axes>();
  if (std::min(order.end()[-2], order.back()) != x.rank() - 2) return {};
  const int first = order.back() == x.rank() - 1 ? 0 : 1;
  return {transpose(product.operand(first), order), transpose(product.operand(1 - first), order)};
}

/// Matches Q K^T. A factor that is the same for all keys, such as a head's learned temperature, is
/// folded into the query.
bool match_product(Value scores, const Shape& heads, AttentionInputs& found) {
  const bool divides = scores.node().is(ScalarOp::Div);
  for (int side = divides ? 1 : 0; side < 2 && (divides || scores.node().is(ScalarOp::Mul));
       ++side) {
    const Value factor = unbroadcast(scores.operand(side));
    if (factor.size(-1) != 1 || !match_product(peel_moves(scores.operand(1 - side)), heads, found))
      continue;
    const Value own = regrouped(broadcast_to(factor, matrices(heads_of(scores), factor)), heads);
    // In float16, the query could overflow where the scores do not.
    if (own.dtype() != found.query.dtype() || own.dtype() == DType::Float16) return false;
    found.query = divides ? found.query / own : found.query * own;
    return true;
  }
  const auto [left, right] = factors_of(scores);
  if (!left) return false;
  found.query = regrouped(peel_scale(left, found.scoring.scale), heads);
  found.key = regrouped(transpose_matrix(peel_scale(right, found.scoring.scale)), heads);
  return true;
}

/// Strips scales, Select masks and up to `terms` added biases from `scores`, in any order, down to
/// Q K^T. On entry, `found` holds those that are applied after `scores`, with batch axes `heads`.
bool match_scores(Value scores, const Shape& heads, AttentionInputs& found, int terms = 3) {
  Scoring& scoring = found.scoring;
  scores = peel_scale(scores, scoring.scale, peel_moves);
  for (const int side : {0, 1}) {
    if (terms == 0 || !scores.node().is(ScalarOp::Add)) break;
    AttentionInputs trial = found;
    Value term = widen(regrouped(scores.operand(1 - side), heads));
    if (scoring.scale != 1) term = term * scoring.scale;
    if (found.visible) term = select(found.visible, term, 0);
    trial.bias = found.bias ? found.bias + term : term;
    if (!match_scores(scores.operand(side), heads, trial, terms - 1)) continue;
    found = trial;
    return true;
  }
  for (const int side : {1, 2}) {
    if (!scores.node().is(ScalarOp::Select)) break;
    const std::optional<double> fill = uniform_value(scores.operand(side));
    if (!fill || (found.visible && *fill * scoring.scale != scoring.fill)) continue;
    const Value condition = regrouped(scores.operand(0), heads);
    const Value visible = side == 2 ? condition : logical_not(condition);
    found.visible = found.visible ? logical_and(found.visible, visible) : visible;
    scoring.fill = *fill * scoring.scale;
    return match_scores(scores.operand(3 - side), heads, found, terms);
  }
  return match_product(scores, heads, found);
}

}  // namespace

Value match_log_sum_exp(Value x) {
  const Value total = peel_casts(x.node().op == Op::Reshape ? x.operand(0) : x);
  const bool is_sum =
      total.node().op == Op::Reduce && total.node().get<Combiner>() == Combiner::Sum;
  const Value terms = is_sum ? peel_casts(total.operand(0)) : total;
  if (!is_sum || !terms.node().is(ScalarOp::Exp) || is_skipped(x.graph(), "log-sum-exp"))
    return log(x);
  const Value result =
      log_sum_exp(widen(terms.operand(0)), reduced_axes(terms.shape(), total.shape()));
  return reshape(cast(result, x.dtype()), x.shape());
}

Value match_attention(Value probabilities, Value value) {
  if (is_skipped(value.graph(), "attention")) return {};
  if (wide(probabilities.dtype()) != DType::Float32 || probabilities.rank() != value.rank() ||
      value.rank() < 2 || value.size() == 0 || probabilities.size() == 0 ||
      probabilities.size(-1) != value.size(-2) ||
      !std::ranges::equal(heads_of(value), heads_of(probabilities),
                          [](int64_t own, int64_t all) { return own == all || own == 1; })) {
    return {};
  }
  // Attention among channels has far fewer scores than values, so there is nothing to save.
  if (value.size(-1) >=
      std::max<int64_t>({160, 4 * probabilities.size(-2), 4 * probabilities.size(-1)}))
    return {};
  AttentionInputs found{};
  const Value plain = peel_nan_guard(peel_dropout(peel_moves(probabilities), found), found);
  if (plain.node().op != Op::Softmax || !match_scores(plain.operand(0), heads_of(plain), found))
    return {};
  found.value =
      regrouped(broadcast_to(value, matrices(heads_of(probabilities), value)), heads_of(plain));
  const auto fits = [&](Value x) { return x.dtype() == probabilities.dtype(); };
  return std::ranges::all_of(std::array{found.query, found.key, value}, fits)
             ? regrouped(attention(found), heads_of(probabilities))
             : Value();
}

}  // namespace onnxgrad::ir
