// Two walks. The first propagates preferred layouts backwards, from readers to producers. The
// second goes forwards, fixes each value's layout and emits the launches.
#include "passes/layout.hpp"

#include "graph/builders/attention.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

using PreferredLayout = std::optional<Strides>;

Axes all_axes(const Shape& shape) { return axis_range(0, static_cast<int>(shape.size())); }

bool only_moves_unit_axes(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

/// The strides under which `node` would read operand `index` without a copy, if it cares. `own` is
/// the preferred layout of the node's result.
PreferredLayout preference_for_operand(const Graph& graph, const Node& node, size_t index,
                                       const PreferredLayout& own) {
  const Shape& shape = graph.type(node.inputs[index]).shape;
  switch (node.op) {
    case Op::Elementwise: return own;
    case Op::Transpose:
      return own ? PreferredLayout(permuted(*own, inverse(node.get<Axes>()))) : own;
    case Op::Assign: return graph.producer(node.inputs[0]).get<Stored>().tensor.strides();
    case Op::Assemble: return own && index > 0 ? own : PreferredLayout();
    case Op::Reshape:
      if (own) {
        if (PreferredLayout passed = reshape_strides(node.types[0].shape, *own, shape))
          return passed;
      }
      return only_moves_unit_axes(shape, node.types[0].shape) ? PreferredLayout()
                                                              : row_major(shape);
    case Op::Broadcast:
    case Op::Slice:
    case Op::Reduce:
    case Op::OverflowCount:
    case Op::Attention:
    case Op::AttentionGrad:
    case Op::MatMul: return {};
    default: return row_major(shape);
  }
}

std::vector<PreferredLayout> find_preferences(const Graph& graph, const std::vector<bool>& live) {
  std::vector<PreferredLayout> preferences(graph.value_count());
  const PreferredLayout none;
  for (size_t index = live.size(); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    if (!live[index]) continue;
    const PreferredLayout& own = node.types.empty() ? none : preferences[node.first_result];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (PreferredLayout preference = preference_for_operand(graph, node, i, own))
        preferences[node.inputs[i]] = std::move(preference);
    }
  }
  return preferences;
}

/// For each value, whether a reader needs it materialized in its own type. Matmuls do not, nor do
/// convolutions for their weights, since they can round a float32 operand as they pack it.
std::vector<bool> find_needed_whole(const Graph& graph, const std::vector<bool>& live) {
  std::vector<bool> needed(graph.value_count());
  for (size_t index = live.size(); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    for (size_t i = 0; live[index] && i < node.inputs.size(); ++i) {
      const bool packs =
          node.op == Op::MatMul || (i == 1 && (node.op == Op::Conv || node.op == Op::ConvDataGrad));
      if (is_view(node.op) ? needed[node.first_result] : !packs) needed[node.inputs[i]] = true;
    }
  }
  return needed;
}

/// The axis with the smallest stride, among those longer than 1. It is -1 if there is none.
int innermost_axis(const View& view) {
  const Axes order = memory_order(view.shape, view.strides);
  const auto found =
      std::find_if(order.rbegin(), order.rend(), [&](int axis) { return view.shape[axis] > 1; });
  return found == order.rend() ? -1 : *found;
}

View swap_last_axes(View view) {
  std::swap(view.shape.end()[-1], view.shape.end()[-2]);
  std::swap(view.strides.end()[-1], view.strides.end()[-2]);
  return view;
}

/// Detects a view that coalesces to [..., rows, groups, run] and is broadcast along both many rows
/// and a short run, as group norm's statistics are in NHWC. Kernels are faster if the runs are
/// expanded into whole rows. Returns the position in `order` at which the run's axes begin.
/// `walked` is the view as coalesced for `order`.
std::optional<size_t> short_repeats_from(const View& view, const View& walked, const Axes& order) {
  constexpr int64_t kLongestRun = 32, kFewestRows = 16;
  if (walked.shape.size() < 3 || walked.strides.back() != 0 || walked.shape.back() > kLongestRun ||
      walked.strides.end()[-3] != 0 || walked.shape.end()[-3] < kFewestRows ||
      view.buffer == kIotaBuffer)
    return std::nullopt;
  size_t first = order.size();
  while (view.strides[order[first - 1]] == 0 || view.shape[order[first - 1]] == 1) --first;
  return first;
}

/// Shrinks to size 1 each broadcast axis of `view` among the first `count` axes of `order`.
View without_repeats(View view, const Axes& order, size_t count) {
  for (const int axis : std::span(order).first(count)) {
    if (view.strides[axis] == 0) view.shape[axis] = 1;
  }
  return view;
}

/// Broadcasts `view` to `shape`.
View repeated_to(View view, const Shape& shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;
  }
  view.shape = shape;
  return view;
}

/// The forward walk. `node_` is the current node, and `views_` says where each value lies.
class Layout {
 public:
  Layout(const Graph& graph, const Target& target)
      : graph_(graph), target_(target), views_(graph.value_count()) {
    const std::vector<bool> live = find_live(graph);
    preferences_ = find_preferences(graph, live);
    needed_whole_ = find_needed_whole(graph, live);
    schedule_.launches.reserve(live.size());
    schedule_.buffers.reserve(live.size());
    for (size_t index = 0; index < live.size(); ++index) {
      node_ = &graph.nodes()[index];
      if (live[index]) place();
    }
    std::stable_partition(schedule_.launches.begin(), schedule_.launches.end(),
                          [&](const Launch& launch) { return !schedule_.writes_state(launch); });
  }

  Schedule take() { return std::move(schedule_); }

 private:
  const View& operand(size_t index) const { return views_[node_->inputs[index]]; }
  View& result(int index = 0) { return views_[node_->first_result + index]; }
  const Type& type() const { return node_->types[0]; }
  Buffer::Kind kind_of(const View& view) const { return schedule_.buffers[view.buffer].kind; }

  View add_buffer(Buffer buffer, const Type& type, Strides strides) {
    schedule_.buffers.push_back(std::move(buffer));
    return {static_cast<int>(schedule_.buffers.size()) - 1, 0, type.dtype, type.shape,
            std::move(strides)};
  }

  View temporary(const Type& type, const Axes& order) {
    const size_t bytes = element_count(type.shape) * size_of(type.dtype);
    return add_buffer({Buffer::Temporary, bytes, 0, {}}, type, dense_strides(type.shape, order));
  }

  Launch& add_launch(Op op) {
    Launch& launch = schedule_.launches.emplace_back();
    launch.op = op;
    if (op != Op::Elementwise) launch.attributes = node_->attributes;
    launch.phase = node_->phase;
    launch.origin = node_->origin;
    return launch;
  }

  void copy(const View& from, const View& to) {
    if (to.size() == 0) return;
    // A copy that loops in the source's order can fuse with the source's producer. But if the
    // innermost axes differ, the scattered writes would cost more than that saves.
    const View& lead = !from.repeats() && innermost_axis(from) == innermost_axis(to) ? from : to;
    transfer(from, to, memory_order(lead.shape, lead.strides), Combiner::Replace);
  }

  /// Emits a launch that copies or reduces `from` into `to`, looping in `order`.
  void transfer(const View& from, const View& to, const Axes& order, Combiner combiner) {
    Expression& expression = add_launch(Op::Elementwise).expression;
    expression.size = from.size();
    const int value = expression.load(coalesced(from, order));
    expression.stores.push_back({value, coalesced(to, order), combiner});
  }

  View copy_of(const View& view) { return copy_of(view, all_axes(view.shape)); }
  View copy_of(const View& view, const Axes& order) {
    View target = temporary({view.dtype, view.shape}, order);
    copy(view, target);
    target.rounding = view.rounding;
    return target;
  }

  /// The operand in row-major order. A copy replaces it for later readers, so that only one of the
  /// two has to be kept.
  View dense_operand(size_t index) {
    View& view = views_[node_->inputs[index]];
    if (view.buffer != kIotaBuffer &&
        same_strides(view.shape, view.strides, row_major(view.shape))) {
      return view;
    }
    if (view.repeats() || kind_of(view) == Buffer::State) return copy_of(view);
    return view = copy_of(view);
  }

  Axes preferred_order() const {
    const PreferredLayout& preference = preferences_[node_->first_result];
    return preference ? memory_order(type().shape, *preference) : all_axes(type().shape);
  }

  /// The order of the full-size operands, from index `first` on. If they disagree, the preferred
  /// order wins if one of them has it, and otherwise the first one's.
  Axes inherited_order(size_t first) const {
    Axes preferred = preferred_order();
    std::optional<Axes> chosen;
    for (size_t i = first; i < node_->inputs.size(); ++i) {
      const View& view = operand(i);
      if (view.repeats() || view.buffer == kIotaBuffer) continue;
      Axes order = memory_order(view.shape, view.strides);
      if (order == preferred || same_strides(view.shape, dense_strides(view.shape, order),
                                             dense_strides(view.shape, preferred)))
        return preferred;
      if (!chosen) chosen = std::move(order);
    }
    return chosen.value_or(preferred);
  }

  /// The operand as an expression that loops in `order` loads it. It is copied first if that access
  /// would be slow. As in dense_operand, the copy serves later readers too.
  View walked_operand(size_t index, const Axes& order) {
    View& view = views_[node_->inputs[index]];
    View walked = coalesced(view, order);
    if (kind_of(view) != Buffer::State && target_.needs_transposing(walked))
      walked = coalesced(view = copy_of(view, order), order);
    const std::optional<size_t> inner = short_repeats_from(view, walked, order);
    if (!inner) return walked;
    view = repeated_to(copy_of(without_repeats(view, order, *inner), order), view.shape);
    return coalesced(view, order);
  }

  void place_elementwise() {
    // A bf16/fp16 copy of a weight, input or constant would only take more memory. Its readers
    // round it as they pack it instead.
    if (node_->is(ScalarOp::Cast) && !needed_whole_[node_->first_result] &&
        is_narrow(type().dtype) && !is_compact(type().dtype) &&
        operand(0).dtype == DType::Float32 && kind_of(operand(0)) != Buffer::Temporary) {
      (result() = operand(0)).rounding = type().dtype;
      return;
    }
    const Axes order = inherited_order(0);
    Instruction instruction{Instruction::Apply, type().dtype, node_->get<ScalarOp>()};
    Expression expression{element_count(type().shape), {}, {}, {}, {}};
    expression.loads.reserve(node_->inputs.size());
    expression.code.reserve(node_->inputs.size() + 1);
    for (size_t i = 0; i < node_->inputs.size(); ++i)
      instruction.operands[i] = expression.load(walked_operand(i, order));
    result() = temporary(type(), order);
    expression.stores.push_back({expression.add(instruction), coalesced(result(), order)});
    add_launch(Op::Elementwise).expression = std::move(expression);
  }

  /// A reduction over short runs (see short_repeats_from) takes two stages: over the rows, and then
  /// within the runs.
  void place_reduce() {
    View source = operand(0);
    const Axes order = memory_order(source.shape, source.strides);
    const auto reduce_into = [&](const View& target) {
      transfer(source, repeated_to(target, source.shape), order, node_->get<Combiner>());
      source = target;
    };
    const View totals = repeated_to(result() = temporary(type(), order), source.shape);
    if (const std::optional<size_t> inner =
            short_repeats_from(totals, coalesced(totals, order), order);
        inner && node_->get<Combiner>() != Combiner::Product)
      reduce_into(
          temporary({wide(type().dtype), without_repeats(totals, order, *inner).shape}, order));
    reduce_into(result());
  }

  void place_overflow_count() {
    const View source = coalesced(operand(0), memory_order(operand(0).shape, operand(0).strides));
    const View& counter = result() = temporary(type(), {});
    Expression& expression = add_launch(Op::Elementwise).expression;
    expression.size = source.size();
    expression.overflow_counts.push_back({expression.load(source),
                                          {counter.buffer, 0, counter.dtype, {source.size()}, {0}},
                                          node_->get<float>()});
  }

  void place_assemble() {
    const View target = result() = temporary(
        type(), preferences_[node_->first_result] ? preferred_order() : inherited_order(1));
    int64_t covered = 0;
    for (size_t i = 1; i < node_->inputs.size(); ++i) covered += operand(i).size();
    if (covered < target.size()) {
      copy({operand(0).buffer, operand(0).offset, operand(0).dtype, target.shape,
            Strides(target.shape.size(), 0)},
           target);
    }
    for (size_t i = 1; i < node_->inputs.size(); ++i) {
      Placement place = place_region(node_->get<Regions>()[i - 1], target.strides);
      copy(operand(i),
           {target.buffer, place.offset, target.dtype, operand(i).shape, place.strides});
    }
  }

  void place_view() {
    View source = operand(0);
    std::optional<Placement> place = ir::place_view(*node_, source.shape, source.strides);
    const PreferredLayout preference =
        preference_for_operand(graph_, *node_, 0, preferences_[node_->first_result]);
    if (!place && preference && !same_strides(source.shape, *preference, row_major(source.shape))) {
      source = copy_of(source, memory_order(source.shape, *preference));
      place = ir::place_view(*node_, source.shape, source.strides);
    }
    if (!place) {
      source = dense_operand(0);
      place = Placement{row_major(type().shape)};
    }
    result() = {source.buffer, source.offset + place->offset, source.dtype,
                type().shape,  std::move(place->strides),     source.rounding};
  }

  /// Emits a matmul, convolution or pooling, with the trivial epilogue that stores `product`.
  void add_product(std::vector<View> inputs, const View& product) {
    Launch& launch = add_launch(node_->op);
    launch.inputs = std::move(inputs);
    launch.product = product;
    launch.expression.size = product.size();
    const int value = launch.expression.add({Instruction::Product, product.dtype});
    launch.expression.stores.push_back(
        {value, {product.buffer, 0, product.dtype, {product.size()}, {1}}});
  }

  /// The kernel takes operands of any strides, and writes rows that may lie anywhere.
  void place_matmul() {
    const int last = static_cast<int>(type().shape.size()) - 1;
    const View preferred{-1, 0, type().dtype, type().shape,
                         dense_strides(type().shape, preferred_order())};
    const int inner = innermost_axis(preferred);
    result() = temporary(type(), inner >= last - 1 ? preferred_order() : all_axes(type().shape));
    // A column-major result is computed as C^T = B^T A^T.
    if (inner == last - 1) {
      add_product({swap_last_axes(operand(1)), swap_last_axes(operand(0))},
                  swap_last_axes(result()));
    } else {
      add_product({operand(0), operand(1)}, result());
    }
  }

  void place_quantized_matmul() {
    const View& zeros = operand(3);
    std::vector<View> inputs{dense_operand(0), dense_operand(1), dense_operand(2),
                             zeros.distinct_size() == 1 ? zeros : dense_operand(3)};
    add_product(std::move(inputs), result() = temporary(type(), {0, 1}));
  }

  /// For kernels whose operands and results are all row-major.
  void place_kernel() {
    std::vector<View> inputs;
    for (size_t i = 0; i < node_->inputs.size(); ++i) inputs.push_back(dense_operand(i));
    for (int i = 0; i < std::ssize(node_->types); ++i) {
      result(i) = temporary(node_->types[i], all_axes(node_->types[i].shape));
    }
    const bool has_product = std::holds_alternative<Window>(node_->attributes);
    if (has_product) {
      add_product(std::move(inputs), result());
    } else {
      add_launch(node_->op).inputs = std::move(inputs);
    }
    for (int i = has_product ? 1 : 0; i < std::ssize(node_->types); ++i) {
      schedule_.launches.back().outputs.push_back(result(i));
    }
  }

  /// The kernel takes operands of any strides, and writes rows that may lie anywhere.
  void place_attention() {
    // A gathered relative position bias has its heads innermost. Make its keys contiguous.
    if (View& bias = views_[node_->inputs[Bias]]; bias.shape.back() > 1 &&
                                                  std::abs(bias.strides.back()) > 1 &&
                                                  kind_of(bias) != Buffer::State) {
      const Axes order = all_axes(bias.shape);
      bias = repeated_to(copy_of(without_repeats(bias, order, order.size())), bias.shape);
    }
    Launch& launch = add_launch(node_->op);
    for (size_t i = 0; i < node_->inputs.size(); ++i) launch.inputs.push_back(operand(i));
    for (int i = 0; i < std::ssize(node_->types); ++i) {
      const Type& own = node_->types[i];
      const PreferredLayout& preference = preferences_[node_->first_result + i];
      Axes order = preference ? memory_order(own.shape, *preference) : all_axes(own.shape);
      const int last = static_cast<int>(order.size()) - 1;
      std::erase(order, last);
      order.push_back(last);
      launch.outputs.push_back(result(i) = temporary(own, order));
    }
  }

  void place_scatter() {
    std::vector<View> inputs{dense_operand(1), dense_operand(2)};
    result() = copy_of(operand(0));
    Launch& launch = add_launch(Op::Scatter);
    launch.inputs = std::move(inputs);
    launch.outputs = {result()};
  }

  void place_send() {
    Launch& launch = add_launch(Op::Send);
    for (size_t i = 0; i < node_->inputs.size(); ++i) launch.inputs.push_back(operand(i));
  }

  void place_input() {
    const int slot = node_->get<Slot>().index;
    schedule_.inputs.resize(std::max<size_t>(schedule_.inputs.size(), slot + 1));
    schedule_.inputs[slot] = type();
    result() = add_buffer({Buffer::Input, 0, slot, {}}, type(), row_major(type().shape));
  }

  void place_output() {
    const int slot = node_->get<Slot>().index;
    const Type type{operand(0).dtype, operand(0).shape};
    schedule_.outputs.resize(std::max<size_t>(schedule_.outputs.size(), slot + 1));
    schedule_.outputs[slot] = type;
    copy(operand(0), add_buffer({Buffer::Output, 0, slot, {}}, type, row_major(type.shape)));
  }

  void place() {
    switch (node_->op) {
      case Op::Input: return place_input();
      case Op::State:
      case Op::Constant: {
        const Tensor& tensor = node_->get<Stored>().tensor;
        const auto kind = node_->op == Op::State ? Buffer::State : Buffer::Constant;
        result() = add_buffer({kind, 0, 0, tensor}, type(), tensor.strides());
        return;
      }
      case Op::Iota:
        result() = {kIotaBuffer, 0, type().dtype, type().shape, row_major(type().shape)};
        return;
      case Op::Elementwise: return place_elementwise();
      case Op::Reduce: return place_reduce();
      case Op::OverflowCount: return place_overflow_count();
      case Op::Assemble: return place_assemble();
      case Op::MatMul: return place_matmul();
      case Op::QuantizedMatMul: return place_quantized_matmul();
      case Op::Attention:
      case Op::AttentionGrad: return place_attention();
      case Op::Scatter: return place_scatter();
      case Op::Output: return place_output();
      case Op::Send: return place_send();
      case Op::Assign:
        // State is copied to state through a temporary, so that no write to state has to wait for
        // another.
        return copy(kind_of(operand(1)) == Buffer::State ? copy_of(operand(1)) : operand(1),
                    operand(0));
      default: return is_view(node_->op) ? place_view() : place_kernel();
    }
  }

  const Graph& graph_;
  const Target& target_;
  Schedule schedule_;
  std::vector<View> views_;
  std::vector<PreferredLayout> preferences_;
  std::vector<bool> needed_whole_;
  const Node* node_ = nullptr;
};

}  // namespace

Schedule lay_out(const Graph& graph, const Target& target) { return Layout(graph, target).take(); }

}  // namespace onnxgrad::ir
