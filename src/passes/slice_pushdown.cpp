// A backward walk propagates the demanded range of each value (a Cut) for as long as all its
// readers demand the same one. A forward walk then rebuilds those nodes with smaller shapes.
#include "passes/slice_pushdown.hpp"

#include <algorithm>
#include <set>

#include "passes/rebuilder.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

/// The range [first, first + count) of the middle axis, with `axis` viewed as [any, length, inner].
/// That form survives a reshape which merges the sliced axis with its neighbours.
struct Cut {
  int axis;
  int64_t length, inner, first, count;
  bool operator==(const Cut&) const = default;

  Cut along(int other) const { return {other, length, inner, first, count}; }
  Shape of(Shape shape) const {
    shape[axis] = shape[axis] / length * count;
    return shape;
  }
};

/// One entry for each operand of a node. An operand without a cut is needed whole.
using Cuts = std::vector<std::optional<Cut>>;

/// The cut that a Slice node makes, if it keeps at most half of one axis. A longer slice would not
/// pay for the copies.
std::optional<Cut> cut_made_by(Value sliced) {
  const Shape& whole = sliced.operand(0).shape();
  const Region& region = sliced.node().get<Regions>()[0];
  const auto axis =
      static_cast<int>(std::ranges::mismatch(whole, sliced.shape()).in1 - whole.begin());
  if (axis == sliced.rank() || region.steps != whole_region(sliced.rank()).steps) return {};
  const Cut cut{axis, whole[axis], 1, region.starts[axis], sliced.size(axis)};
  if (2 * cut.count > cut.length || cut.of(whole) != sliced.shape()) return {};
  return cut;
}

/// The same cut on the operand of a Reshape, if it falls within a single axis there.
std::optional<Cut> cut_before_reshape(Value reshaped, Cut cut) {
  const Shape& shape = reshaped.operand(0).shape();
  const Strides strides = row_major(shape);
  const int64_t stride = row_major(reshaped.shape())[cut.axis] * cut.inner;
  for (cut.axis = 0; cut.axis < std::ssize(shape); ++cut.axis) {
    cut.inner = stride / strides[cut.axis];
    if (stride % strides[cut.axis] == 0 && shape[cut.axis] % (cut.inner * cut.length) == 0)
      return cut;
  }
  return {};
}

/// The cuts of the operands that suffice to compute `cut` of `value`. Empty if the cut cannot be
/// pushed through this node.
Cuts cuts_before(Value value, const Cut& cut) {
  const Node& node = value.node();
  Cuts cuts(node.inputs.size());
  for (int i = 0; i < std::ssize(cuts); ++i) {
    const Value operand = value.operand(i);
    if (operand.rank() == value.rank() && operand.size(cut.axis) > 1) cuts[i] = cut;
  }
  const int from_end = value.rank() - 1 - cut.axis;
  switch (node.op) {
    case Op::Elementwise:
    case Op::StopGradient:
    case Op::Broadcast:
    case Op::Reduce: return cuts;
    case Op::Transpose: return {cut.along(node.get<Axes>()[cut.axis])};
    case Op::Reshape: cuts[0] = cut_before_reshape(value, cut); return cuts[0] ? cuts : Cuts();
    case Op::Softmax:
    case Op::LogSoftmax: return from_end > 0 ? cuts : Cuts();
    case Op::Norm:
      return std::ranges::count(node.get<Normalization>().axes, cut.axis) ? Cuts() : cuts;
    case Op::QuantizedMatMul: return from_end == 1 ? Cuts{cut, {}, {}, {}} : Cuts();
    case Op::MatMul:
      if (from_end < 2) cuts[from_end].reset();
      return cuts;
    case Op::Attention:
      // Dropout's random numbers depend on the element index, so a cut would change its mask.
      if (from_end == 0 || uniform_value(value.operand(Ratio)) != 0) return {};
      if (from_end == 1) cuts[Key] = cuts[ValueHeads] = std::nullopt;
      return cuts;
    default: return {};
  }
}

/// Applies `cut` to `x`, with views.
Value part_of(Value x, const Cut& cut) {
  if (x.node().op == Op::Broadcast && x.operand(0).size(cut.axis) == 1)
    return broadcast_to(x.operand(0), cut.of(x.shape()));
  if (x.size(cut.axis) == cut.length) return slice(x, cut.axis, cut.first, cut.count);
  const Value outer = split_axis(x, cut.axis, x.size(cut.axis) / (cut.length * cut.inner));
  const Value middle = split_axis(outer, cut.axis + 1, cut.length);
  return reshape(slice(middle, cut.axis + 1, cut.first, cut.count), cut.of(x.shape()));
}

class SlicePusher {
 public:
  explicit SlicePusher(const std::vector<Value*>& roots)
      : graph_(roots[0]->graph()),
        demands_(graph_.value_count()),
        rebuilder_(graph_),
        plans_(graph_.nodes().size()) {
    for (const Value* root : roots) demand(root->id(), {});
    const std::vector<bool> pinned = find_live(graph_);
    for (size_t index = plans_.size(); index-- > 0;) plan(index, pinned[index]);
    for (size_t index = 0; index < plans_.size(); ++index) {
      if (!plans_[index].empty() && !pinned[index]) rebuild(graph_.nodes()[index], plans_[index]);
    }
  }

  /// The rebuilt value for `id`. It is sliced here if `cut` was not pushed into its producer.
  Value fetch(ValueId id, const std::optional<Cut>& cut = {}) const {
    const Value made = rebuilder_.latest(id);
    return !cut || demands_[id].cut ? made : part_of(made, *cut);
  }

 private:
  /// What a value's readers need: `cut` if they all agree on it, and otherwise the whole value.
  struct Demand {
    bool is_read = false;
    std::optional<Cut> cut;
  };

  void demand(ValueId id, const std::optional<Cut>& cut) {
    Demand& own = demands_[id];
    own = {true, !own.is_read || own.cut == cut ? cut : std::nullopt};
  }

  /// Chooses the cuts of a node's operands. A node is pinned if an effect depends on it.
  void plan(size_t index, bool is_pinned) {
    const Node& node = graph_.nodes()[index];
    const auto results = std::span(demands_).subspan(node.first_result, node.types.size());
    const auto read = std::ranges::count_if(results, &Demand::is_read);
    if (read == 0 && !is_pinned) return;
    const Value value(graph_, node.first_result);
    Cuts& cuts = plans_[index];
    if (!is_pinned && read == 1 && results[0].cut) cuts = cuts_before(value, *results[0].cut);
    if (cuts.empty()) {
      for (Demand& result : results) result.cut.reset();
      cuts.resize(node.inputs.size());
      if (!is_pinned && node.op == Op::Slice) cuts[0] = cut_made_by(value);
    }
    for (size_t i = 0; i < cuts.size(); ++i) demand(node.inputs[i], cuts[i]);
  }

  void rebuild(const Node& node, const Cuts& cuts) {
    const std::optional<Cut>& cut = demands_[node.first_result].cut;
    if (!cut && !rebuilder_.has_new_operand(node)) return;
    rebuilder_.work_for(node);
    Values operands;
    for (size_t i = 0; i < cuts.size(); ++i) operands.push_back(fetch(node.inputs[i], cuts[i]));
    std::vector<Type> types = node.types;
    for (Type& type : types) {
      if (cut) type.shape = cut->of(type.shape);
    }
    // A slice that has moved on leaves nothing to do here.
    rebuilder_.rebuild(node, node.op == Op::Slice && cuts[0] ? Op::Reshape : node.op, operands,
                       types);
  }

  Graph& graph_;
  std::vector<Demand> demands_;
  Rebuilder rebuilder_;
  std::vector<Cuts> plans_;  // The operands' cuts, for each live node.
};

}  // namespace

void push_slices_down(const std::vector<Value*>& roots) {
  if (roots.empty()) return;
  const SlicePusher pusher(roots);
  // A root may be listed twice.
  const std::set<Value*> distinct(roots.begin(), roots.end());
  for (Value* root : distinct) *root = pusher.fetch(root->id());
}

}  // namespace onnxgrad::ir
