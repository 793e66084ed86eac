// Walks the nodes in reverse, applies their rules (gradient_rules.cpp), and sums each value's
// gradient terms.
#include "passes/autodiff/autodiff.hpp"

#include "graph/builders.hpp"
#include "passes/autodiff/gradient_rules.hpp"
#include "passes/pipeline.hpp"

namespace onnxgrad::ir {
namespace {

/// Whether the bounding boxes of two regions are disjoint.
bool are_apart(const Region& a, const Shape& a_shape, const Region& b, const Shape& b_shape) {
  for (size_t axis = 0; axis < a_shape.size(); ++axis) {
    const auto span = [&](const Region& region, const Shape& shape) {
      const int64_t first = region.starts[axis];
      const int64_t last = first + (shape[axis] - 1) * region.steps[axis];
      return std::pair(std::min(first, last), std::max(first, last));
    };
    const auto [a_low, a_high] = span(a, a_shape);
    const auto [b_low, b_high] = span(b, b_shape);
    if (a_high < b_low || b_high < a_low) return true;
  }
  return false;
}

/// Rewrites a scatter-add into a large table of zeros (an embedding's gradient) as a gather from a
/// small table, which has one row per index and one row of zeros. The gather fuses into its
/// readers, so the dense gradient is never stored.
Value as_gather(Value scattered) {
  Graph& graph = scattered.graph();
  const Value indices = scattered.operand(1);
  Type rows = scattered.type();
  rows.shape[0] = indices.size() + 1;
  const Value none =
      full(graph, {DType::Int64, {scattered.size(0)}}, static_cast<double>(indices.size()));
  const Value places = scatter(none, indices, iota(graph, indices.shape()), 0, Combiner::Replace);
  return gather(scatter(full(graph, rows, 0), gather(places, indices, 0), scattered.operand(2), 0,
                        Combiner::Sum),
                places, 0);
}

bool is_mostly_zeros(Value scattered) {
  return scattered.node().get<Along>().axis == 0 &&
         scattered.size(0) > 4 * scattered.operand(1).size() &&
         scattered.size() >= 32 * scattered.size(0);
}

/// Whether `term` is a matmul with so small a K that its result is larger than its operands, like a
/// weight's gradient from one iteration of an unrolled loop.
bool is_small_k_matmul(Value term) {
  return term.node().op == Op::MatMul && term.rank() == 2 &&
         term.operand(0).size() + term.operand(1).size() < term.size() &&
         term.operand(0).dtype() == term.dtype() && term.operand(1).dtype() == term.dtype();
}

/// Accumulates the gradient terms of one value. Terms from slices and gathers are mostly zeros, so
/// they stay sparse until the total is needed. Matmuls with a small K are concatenated along K:
///   A1 B1 + A2 B2 + ... = [A1 A2 ...] [B1; B2; ...].
class GradientSum {
 public:
  void add(Value term) {
    const Node& node = term.node();
    type_ = term.type();
    const bool sparse = node.op == Op::Assemble ||
                        (node.op == Op::Scatter && node.get<Along>().combiner == Combiner::Sum);
    if (is_small_k_matmul(term)) {
      add_product(term);
    } else if (!sparse || uniform_value(term.operand(0)) != 0) {
      join_products();
      add_dense(term);
    } else if (node.op == Op::Scatter) {
      scatters_.push_back(term);
    } else {
      int index = 0;
      for (const Region& region : node.get<Regions>()) add_piece(term.operand(++index), region);
    }
  }

  Value total() {
    join_products();
    join_pieces();
    for (const Value term : std::exchange(scatters_, {})) {
      if (is_mostly_zeros(term)) {
        add_dense(as_gather(term));
        continue;
      }
      dense_ = !dense_ ? term
                       : scatter(dense_, term.operand(1), term.operand(2),
                                 term.node().get<Along>().axis, Combiner::Sum);
    }
    return dense_;
  }

 private:
  void add_dense(Value term) { dense_ = dense_ ? dense_ + term : term; }

  void add_product(Value term) {
    constexpr int64_t kDeepEnough = 512;  // A larger K keeps more operands alive, for no gain.
    products_.push_back(term);
    depth_ += term.operand(1).size(0);
    if (depth_ >= kDeepEnough) join_products();
  }

  void join_products() {
    if (products_.size() > 2) {
      Values lefts, rights;
      for (const Value term : products_) {
        lefts.push_back(transpose_matrix(term.operand(0)));
        rights.push_back(term.operand(1));
      }
      products_ = {matmul(transpose_matrix(concat(lefts, 0)), concat(rights, 0))};
    }
    for (const Value term : std::exchange(products_, {})) add_dense(term);
    depth_ = 0;
  }

  void add_piece(Value piece, const Region& region) {
    for (size_t i = 0; i < pieces_.size(); ++i) {
      if (are_apart(regions_[i], pieces_[i].shape(), region, piece.shape())) continue;
      if (regions_[i] == region && pieces_[i].shape() == piece.shape()) {
        pieces_[i] = pieces_[i] + piece;
        return;
      }
      join_pieces();
    }
    pieces_.push_back(piece);
    regions_.push_back(region);
  }

  void join_pieces() {
    if (pieces_.empty()) return;
    add_dense(assemble(type_.shape, scalar(pieces_[0].graph(), type_.dtype, 0), pieces_, regions_));
    pieces_.clear();
    regions_.clear();
  }

  Type type_;
  Value dense_;
  Values pieces_, scatters_, products_;
  int64_t depth_ = 0;  // The total K of `products_`.
  Regions regions_;
};

/// Activity analysis: for each value, whether it depends differentiably on a source.
std::vector<bool> find_active(const Graph& graph, const Values& sources) {
  std::vector<bool> active(graph.value_count());
  for (const Value source : sources) active[source.id()] = true;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::StopGradient && node.inputs.size() == 1) continue;
    if (std::ranges::none_of(node.inputs, [&](ValueId id) { return active[id]; })) continue;
    for (int i = 0; i < std::ssize(node.types); ++i) {
      if (is_float(node.types[i].dtype)) active[node.first_result + i] = true;
    }
  }
  return active;
}

}  // namespace

Values differentiate(const std::vector<Seed>& seeds, const Values& sources, Phase phase) {
  if (sources.empty()) return {};
  Graph& graph = sources[0].graph();
  graph.phase = phase;
  const std::vector<bool> active = find_active(graph, sources);
  std::vector<GradientSum> sums(active.size());
  const auto give = [&](Value value, Value gradient) {
    sums[value.id()].add(cast(broadcast_to(gradient, value.shape()), gradient_type(value.dtype())));
  };
  size_t remaining = graph.nodes().size();
  for (const Seed& seed : seeds) {
    if (active[seed.value.id()]) give(seed.value, seed.gradient);
  }
  while (remaining-- > 0) {
    const Node& node = graph.nodes()[remaining];
    if (node.types.empty() || node.inputs.empty()) continue;
    graph.origin = node.origin;
    Backward backward{Value(graph, node.first_result), {}, active, give};
    bool arrives = false;
    for (size_t i = 0; i < node.types.size(); ++i) {
      backward.gradients.push_back(sums[node.first_result + i].total());
      arrives = arrives || backward.gradients.back();
    }
    if (arrives) apply_gradient_rule(backward);
  }
  Values gradients;
  for (const Value source : sources) gradients.push_back(sums[source.id()].total());
  Values roots = gradients;
  for (const Seed& seed : seeds) roots.push_back(seed.value);
  after_pass(graph, "autodiff", roots);
  return gradients;
}

}  // namespace onnxgrad::ir
