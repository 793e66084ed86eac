// One forward walk rebuilds each node and chooses its type. Afterwards, an elementwise node may mix
// float types, since kernels compute them all in float32.
#include "passes/precision.hpp"

#include <cmath>
#include <limits>
#include <numbers>
#include <set>

#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "passes/pipeline.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

/// What the pass has made of a value:
/// - Plain: this pass does not narrow it.
/// - Held: it derives from a matmul or convolution, but is held in float32, since it may be out of
///   the narrow type's range.
/// - Narrow: it has the narrow type.
enum class Kind : uint8_t { Plain, Held, Narrow };

struct Rebuilt {
  Value value;
  Kind kind = Kind::Plain;
};

bool can_narrow(DType dtype) { return wide(dtype) == DType::Float32 && size_of(dtype) > 1; }

/// Backward reachability: for each value, whether it flows into a node that `matches`. If `pass` is
/// given, the path may only cross nodes that it accepts.
std::vector<bool> leads_to(const Graph& graph, const std::vector<bool>& live,
                           bool (*matches)(const Node&), bool (*pass)(const Node&) = nullptr) {
  std::vector<bool> leads(graph.value_count());
  for (size_t index = live.size(); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    bool found = live[index] && matches(node);
    for (size_t i = 0; i < node.types.size() && (pass == nullptr || pass(node)); ++i)
      found = found || leads[node.first_result + i];
    for (const ValueId input : node.inputs) leads[input] = leads[input] || found;
  }
  return leads;
}

bool multiplies(const Node& node) {
  return is_matmul_or_conv(node.op) || node.op == Op::QuantizedMatMul ||
         contains(std::array{Op::Recurrence, Op::RecurrenceGrad, Op::Attention, Op::AttentionGrad},
                  node.op);
}

bool makes_index(const Node& node) {
  return node.is(ScalarOp::Cast) && is_integer(node.types[0].dtype);
}

bool is_one_of(const Node& node, std::initializer_list<ScalarOp> ops) {
  return node.op == Op::Elementwise && contains(ops, node.get<ScalarOp>());
}

/// Applies `convert` to the value underneath the views of `x`, and reapplies the views. So a value
/// and its transpose share one conversion.
Value beneath_views(Value x, const std::function<Value(Value)>& convert) {
  const Node& node = x.node();
  if (!is_view(node.op) || node.op == Op::Slice) return convert(x);
  const Value inner = beneath_views(x.operand(0), convert);
  return x.graph().add(node.op, {inner}, {{inner.dtype(), x.shape()}}, node.attributes);
}

/// Casts to `dtype`, clamping finite values to its range. Infinities and NaN are not clamped.
Value saturated(Value x, DType dtype) {
  const double largest = largest_finite(dtype);
  x = widen(x);
  return cast(
      select(abs(x) < std::numeric_limits<double>::infinity(), clamp(x, -largest, largest), x),
      dtype);
}

/// The power of two that brings the largest element of `x` just within the range of `dtype`.
Value fitting_scale(Value x, DType dtype) {
  const Value largest = reshape(reduce(Combiner::Max, abs(widen(x)), axis_range(0, x.rank())), {});
  const Value room = log(largest_finite(dtype) / cast(largest, DType::Float64)) / std::numbers::ln2;
  // The upper bound keeps the product of two scales finite.
  return power_of_two(clamp(floor(room), -120, 60));
}

class Rewriter {
 public:
  Rewriter(const Values& results, const Narrowing& how)
      : graph_(results[0].graph()),
        how_(how),
        rebuilt_(graph_.value_count()),
        learned_(rebuilt_.size()),
        masks_(rebuilt_.size()) {
    const std::vector<bool> live = find_live(graph_, results);
    // A guard expects exactly what lowering computed, so its inputs keep their precision.
    decides_ = leads_to(graph_, live, [](const Node& node) { return node.op == Op::Guard; });
    multiplied_ = leads_to(graph_, live, multiplies);
    before_head_ = leads_to(graph_, live, [](const Node& node) {
      return multiplies(node) && node.phase == Phase::Forward;
    });
    coordinates_ = leads_to(graph_, live, makes_index, [](const Node& node) {
      return node.op == Op::Elementwise || is_view(node.op);
    });
    for (size_t index = 0; index < live.size(); ++index) {
      node_ = &graph_.nodes()[index];
      graph_.phase = node_->phase;
      graph_.origin = node_->origin;
      if (live[index] && !is_effect(node_->op)) visit();
      if (node_->op != Op::Check || operand(0).value.id() == node_->inputs[0]) continue;
      graph_.add(Op::Check, {operand(0).value}, {}, node_->attributes);
      graph_.withdraw(index);
    }
  }

  Value operator()(Value old) const { return cast(rebuilt_[old.id()].value, old.dtype()); }

 private:
  const Rebuilt& operand(size_t index) const { return rebuilt_[node_->inputs[index]]; }
  DType old_type() const { return node_->types[0].dtype; }
  DType type_of(Kind kind) const { return kind == Kind::Narrow ? how_.dtype : DType::Float32; }
  bool has_operand(Kind kind) const {
    return std::ranges::any_of(node_->inputs,
                               [&](ValueId id) { return rebuilt_[id].kind == kind; });
  }
  /// Narrow, except within the loss, and for a gradient that feeds no matmul or convolution. Such a
  /// gradient is on its way to a weight, whose gradient stays in float32.
  Kind narrowest() const {
    const bool stays = node_->phase == Phase::Loss ||
                       (node_->phase == Phase::Backward && !multiplied_[node_->first_result]);
    return stays ? Kind::Held : Kind::Narrow;
  }

  void visit() {
    const Node& node = *node_;
    operands_.clear();
    bool learned = node.op == Op::State;
    bool changed = false;
    for (const ValueId id : node.inputs) {
      operands_.push_back(rebuilt_[id].value);
      learned = learned || learned_[id];
      changed = changed || operands_.back().id() != id;
    }
    bool decides = false;
    for (ValueId id = node.first_result; id < node.first_result + std::ssize(node.types); ++id) {
      rebuilt_[id] = {Value(graph_, id)};
      learned_[id] = learned;
      masks_[id] = learned ? has_mask() : is_mask(Value(graph_, id));
      decides = decides || decides_[id];
    }
    // A forward matmul that depends on no weight computes positions or angles, and stays wide.
    const auto fits = [&](ValueId id) { return can_narrow(graph_.type(id).dtype); };
    if (decides) return;
    if (is_matmul_or_conv(node.op) && (learned || node.phase == Phase::Backward) &&
        std::ranges::all_of(node.inputs, fits))
      return rebuild_product();
    if (node.op == Op::QuantizedMatMul && fits(node.inputs[0])) {
      narrow_operand(0);
      return emit(narrowest());
    }
    const bool attends = node.op == Op::Attention || node.op == Op::AttentionGrad;
    if (changed || (attends && learned && fits(node.inputs[Query]))) rebuild();
  }

  /// Adds the node again, on `operands_`. Its first result gets `kind` and `dtype`, and the results
  /// that `narrowed` lists get the narrow type.
  void emit(Kind kind, DType dtype, std::initializer_list<int> narrowed = {}) {
    std::vector<Type> types = node_->types;
    types[0].dtype = dtype;
    for (const int index : narrowed) types[index].dtype = how_.dtype;
    const Value first = graph_.add(node_->op, operands_, types, node_->attributes);
    for (int i = 0; i < std::ssize(types); ++i) {
      const Kind own = i == 0 ? kind : contains(narrowed, i) ? Kind::Narrow : Kind::Plain;
      rebuilt_[node_->first_result + i] = {first.sibling(i),
                                           can_narrow(types[i].dtype) ? own : Kind::Plain};
    }
  }
  void emit(Kind kind) { emit(kind, can_narrow(old_type()) ? type_of(kind) : old_type()); }

  void restore_operand(size_t index) {
    operands_[index] = cast(operands_[index], graph_.type(node_->inputs[index]).dtype);
  }
  void narrow_operand(size_t index) {
    operands_[index] = beneath_views(operands_[index], [&](Value x) {
      return graph_.is_fixed(x) && x.dtype() != how_.dtype ? saturated(x, how_.dtype)
                                                           : cast(x, how_.dtype);
    });
  }

  /// Narrows the operands of a matmul or convolution. For FP8, each is first multiplied by a
  /// per-tensor scale, which is divided out of the result. Gradients use E5M2, and the rest E4M3.
  void rebuild_product() {
    if (!how_.eight_bit_products) {
      narrow_operand(0);
      narrow_operand(1);
      return emit(narrowest());
    }
    Value scale = scalar(graph_, DType::Float32, 1);
    for (Value& each : operands_) {
      each = beneath_views(each, [&](Value x) {
        // Autodiff may have concatenated forward activations, so check the first piece's phase.
        const Value source = x.node().op == Op::Assemble ? x.operand(1) : x;
        const DType dtype =
            source.node().phase == Phase::Backward ? DType::Float8E5M2 : DType::Float8E4M3FN;
        const Value own = fitting_scale(x, dtype);
        scale = scale * own;
        return cast(widen(x) * own, dtype);
      });
    }
    emit(Kind::Held);
    Rebuilt& result = rebuilt_[node_->first_result];
    result = {cast(result.value * (1 / scale), type_of(narrowest())), narrowest()};
  }

  /// Whether a value that depends on no weight may be an additive mask, with entries such as -1e9
  /// that are too large for the narrow type.
  bool is_mask(Value x) const {
    const std::optional<double> number = uniform_value(x);
    return is_float(x.dtype()) && (!number || (std::isfinite(*number) &&
                                               std::abs(*number) > largest_finite(how_.dtype) / 2));
  }
  /// Whether a mask among the operands would show in the result.
  bool has_mask() const {
    using enum ScalarOp;
    const auto is_number = [](Value x) { return uniform_value(x).has_value(); };
    const bool keeps = is_view(node_->op) || node_->op == Op::Assemble ||
                       is_one_of(*node_, {Cast, Neg, Add, Sub, Max, Min, Select}) ||
                       (is_one_of(*node_, {Mul, Div}) && std::ranges::any_of(operands_, is_number));
    return keeps && std::ranges::any_of(node_->inputs, [&](ValueId id) { return masks_[id]; });
  }
  /// Whether the node follows the last forward matmul or convolution. There, the values are
  /// probabilities and often their logarithms, which stay in float32.
  bool is_in_head() const { return !before_head_[node_->first_result]; }

  /// Whether an elementwise result must stay in float32.
  bool is_held() const {
    using enum ScalarOp;
    if (node_->phase == Phase::Backward) return !has_operand(Kind::Narrow);
    // Powers overflow where their operands do not, as in a norm that is spelled out.
    const bool is_power = is_one_of(*node_, {Pow, Exp, Expm1}) ||
                          (node_->is(Mul) && node_->inputs[0] == node_->inputs[1]);
    return is_power || has_mask() || coordinates_[node_->first_result] ||
           (is_in_head() && !node_->is(Add)) ||
           (has_operand(Kind::Held) &&
            is_one_of(*node_, {Neg, Abs, Add, Sub, Mul, Div, Max, Min, Select}));
  }

  void rebuild_elementwise() {
    const auto op = node_->get<ScalarOp>();
    if (op == ScalarOp::Cast) {
      const bool held = can_narrow(old_type()) && operand(0).kind != Kind::Plain;
      rebuilt_[node_->first_result] = {cast(operands_[0], old_type()),
                                       held ? Kind::Held : Kind::Plain};
      return;
    }
    if (op == ScalarOp::Equal && has_operand(Kind::Narrow)) {
      // Gradient rules such as Max's compare an operand with the narrow result, so both sides must
      // be rounded alike.
      for (Value& x : operands_) x = cast(x, how_.dtype);
    }
    if (!has_operand(Kind::Narrow) && !has_operand(Kind::Held)) return emit(Kind::Plain);
    emit(is_held() ? Kind::Held : narrowest());
  }

  /// If a named value is no longer Plain in the forward pass, its gradient is made narrow.
  void rebuild_proxy() {
    const std::string& name = node_->get<Name>().text;
    if (node_->phase != Phase::Backward && operand(0).kind != Kind::Plain)
      narrow_proxies_.insert(name);
    if (node_->phase != Phase::Backward || !narrow_proxies_.contains(name)) {
      return emit(operand(0).kind, operands_[0].dtype());
    }
    narrow_operand(0);
    emit(Kind::Narrow);
  }

  void rebuild() {
    const Kind first = operand(0).kind;
    switch (node_->op) {
      case Op::Elementwise: return rebuild_elementwise();
      case Op::Proxy: return rebuild_proxy();
      case Op::Reshape:
      case Op::Transpose:
      case Op::Broadcast:
      case Op::Slice:
      case Op::StopGradient:
      case Op::Gather:
      case Op::MaxPool:
      case Op::MaxPoolGrad:
      case Op::SumPool:
      case Op::SumPoolGrad: return emit(first, operands_[0].dtype());
      case Op::Reduce: {
        const auto combiner = node_->get<Combiner>();
        const bool picks = combiner == Combiner::Max || combiner == Combiner::Min;
        return picks ? emit(first, operands_[0].dtype()) : emit(Kind::Plain);
      }
      case Op::Assemble:
        if (!has_operand(Kind::Narrow) && !has_operand(Kind::Held)) return emit(Kind::Plain);
        return emit(has_operand(Kind::Held) || has_mask() ? Kind::Held : narrowest());
      case Op::Softmax:
      case Op::Norm:
        return emit(first == Kind::Plain ? first : is_in_head() ? Kind::Held : narrowest());
      case Op::LogSoftmax: return emit(Kind::Held);
      case Op::CrossEntropy: return emit(Kind::Plain);
      case Op::Attention:
      case Op::AttentionGrad:
        for (const size_t index : {Query, Key, ValueHeads}) narrow_operand(index);
        if (node_->op == Op::Attention) return emit(narrowest());
        narrow_operand(OutputGradient);
        return emit(Kind::Narrow, how_.dtype, {Key, ValueHeads});
      case Op::Recurrence:
      case Op::RecurrenceGrad:
        // The cell is a running sum, and stays wide.
        narrow_operand(1);
        for (const size_t index : {2, 3}) restore_operand(index);
        if (node_->op == Op::Recurrence) return emit(Kind::Narrow, how_.dtype, {3});
        restore_operand(5);
        return emit(Kind::Narrow);
      default:
        for (size_t index = 0; index < operands_.size(); ++index) restore_operand(index);
        return emit(Kind::Held, old_type());
    }
  }

  Graph& graph_;
  Narrowing how_;
  std::vector<Rebuilt> rebuilt_;
  // For each original value: whether it depends on state, and whether it may hold a mask.
  std::vector<bool> learned_, masks_;
  // Whether it flows into, in this order: a guard, any matmul-like node, a forward one, and a cast
  // to an integer (through elementwise nodes and views only).
  std::vector<bool> decides_, multiplied_, before_head_, coordinates_;
  std::set<std::string> narrow_proxies_;
  const Node* node_ = nullptr;
  Values operands_;
};

}  // namespace

Values narrow(const Values& results, const Narrowing& how) {
  const Rewriter rewriter(results, how);
  Values rebuilt;
  for (const Value result : results) rebuilt.push_back(rewriter(result));
  after_pass(results[0].graph(), "precision", rebuilt);
  return rebuilt;
}

}  // namespace onnxgrad::ir
