// A forward walk traces the axis of positions, and finds the nodes that can be packed. A backward
// walk finds which list of tokens each needs, and a second forward walk rebuilds them.
#include "passes/token_packing.hpp"

#include "passes/rebuilder.hpp"

namespace onnxgrad::ir {
namespace {

/// In rising order of what must be computed.
enum class Tokens : uint8_t { None, Labelled, Needed, Padded };

class TokenPacker {
 public:
  TokenPacker(const TokenPacking& packing, const std::vector<Value*>& roots)
      : graph_(packing.ids.graph()),
        packing_(packing),
        batch_(packing.ids.size(0)),
        positions_(packing.ids.size(1)),
        facts_(graph_.value_count()),
        rebuilder_(graph_) {
    const size_t count = graph_.nodes().size();
    facts_[packing.ids.id()].stride = 1;
    for (const Value labels : packing.labels) facts_[labels.id()].follows_labels = true;
    for (size_t index = 0; index < count; ++index) trace(graph_.nodes()[index]);
    for (const Value* root : roots) facts_[root->id()].wanted = Tokens::Padded;
    for (size_t index = count; index-- > 0;) plan(graph_.nodes()[index]);
    for (size_t index = 0; index < count; ++index) rebuild(graph_.nodes()[index]);
    for (Value* root : roots) {
      if (root->id() < std::ssize(facts_)) *root = fetch(*root, Tokens::Padded);
    }
    graph_.has_spare_rows = true;
  }

 private:
  struct Facts {
    int64_t stride = 0;  // From one position to the next, in row-major order. 0 if it has none.
    bool can_pack = false, follows_labels = false;
    Tokens wanted = Tokens::None;  // By its readers, and then what it is computed on.
  };

  /// How many leading axes are the batch and the positions. It is 0 if there are no such.
  int token_axes(const Shape& shape) const {
    int64_t tokens = 1;
    for (int axes = 1; const int64_t size : shape) {
      if ((tokens *= size) == batch_ * positions_) return axes;
      ++axes;
    }
    return 0;
  }

  /// The stride of positions in `y`, which has the axes of its operand `x` in `order`.
  int64_t stride_through(Value x, Value y, const Axes& order) const {
    const int64_t stride = facts_[x.id()].stride;
    const Strides from = row_major(x.shape()), to = row_major(y.shape());
    for (int axis = 0; stride > 0 && x.rank() == y.rank() && axis < y.rank(); ++axis) {
      const int64_t inner = stride / from[order[axis]];
      if (stride % from[order[axis]] == 0 && y.size(axis) % (inner * positions_) == 0 &&
          y.size(axis) == x.size(order[axis]))
        return inner * to[axis];
    }
    return 0;
  }

  int64_t stride_of(const Node& node) const {
    const Value y(graph_, node.first_result);
    const Axes same = axis_range(0, y.rank());
    switch (node.op) {
      case Op::Reshape: return facts_[node.inputs[0]].stride;
      case Op::CrossEntropy: return facts_[node.inputs[0]].stride / y.operand(0).size(-1);
      case Op::Transpose: return stride_through(y.operand(0), y, node.get<Axes>());
      case Op::Gather:
        return facts_[node.inputs[1]].stride *
               element_count(std::span(y.operand(0).shape()).subspan(node.get<Along>().axis + 1));
      case Op::MatMul:
      case Op::QuantizedMatMul:
      case Op::Attention: return stride_through(y.operand(0), y, same);
      default: break;
    }
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (const int64_t stride = stride_through(y.operand(i), y, same)) return stride;
    }
    return 0;
  }

  static bool is_product(const Node& node) {
    return node.op == Op::MatMul || node.op == Op::QuantizedMatMul;
  }

  /// Whether each token's result follows from that token's operands alone.
  bool treats_tokens_apart(const Node& node, int axes) const {
    const Value y(graph_, node.first_result);
    const auto keeps_tokens = [&](Value x) {
      return x.rank() >= axes &&
             std::equal(y.shape().begin(), y.shape().begin() + axes, x.shape().begin());
    };
    switch (node.op) {
      case Op::Elementwise:
      case Op::Proxy:
      case Op::StopGradient: return true;
      case Op::Reshape: return token_axes(y.operand(0).shape()) > 0;
      case Op::Broadcast:
      case Op::Reduce:
      case Op::CrossEntropy: return keeps_tokens(y.operand(0));
      case Op::Slice: {
        const std::vector<int64_t>& steps = node.get<Regions>()[0].steps;
        return keeps_tokens(y.operand(0)) &&
               std::count(steps.begin(), steps.begin() + axes, 1) == axes;
      }
      case Op::Norm: return std::ranges::min(node.get<Normalization>().axes) >= axes;
      case Op::Softmax:
      case Op::LogSoftmax: return axes < y.rank();
      default: return is_product(node) && y.rank() == 2 && axes == 1;
    }
  }

  /// Packing starts at a matmul, since nothing cheaper would pay for the copies.
  void trace(const Node& node) {
    if (node.types.empty() || node.inputs.empty() || node.op == Op::List) return;
    const Value y(graph_, node.first_result);
    if (y.size() == 0) return;
    const int64_t stride = facts_[y.id()].stride = stride_of(node);
    const int axes = token_axes(y.shape());
    const auto any_operand = [&](bool Facts::*fact) {
      return std::ranges::any_of(node.inputs, [&](ValueId id) { return facts_[id].*fact; });
    };
    const bool follows_labels = any_operand(&Facts::follows_labels);
    const bool can_pack =
        axes > 0 && stride * batch_ * positions_ == y.size() && treats_tokens_apart(node, axes) &&
        (is_product(node) || any_operand(&Facts::can_pack)) &&
        (node.op == Op::CrossEntropy ? bool(packing_.labelled.tokens) : !follows_labels);
    for (Facts& result : std::span(facts_).subspan(y.id(), node.types.size())) {
      result.can_pack = can_pack;
      result.follows_labels = follows_labels;
    }
  }

  void plan(const Node& node) {
    const auto results = std::span(facts_).subspan(node.first_result, node.types.size());
    if (results.empty()) return;
    Tokens own = std::ranges::max(results, {}, &Facts::wanted).wanted;
    if (own == Tokens::None) return;
    own = !results[0].can_pack          ? Tokens::Padded
          : node.op == Op::CrossEntropy ? Tokens::Labelled
                                        : std::min(own, Tokens::Needed);
    for (Facts& result : results) result.wanted = own;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Tokens& wanted = facts_[node.inputs[i]].wanted;
      wanted = std::max(wanted, has_tokens(node, i) ? own : Tokens::Padded);
    }
  }

  /// Whether that operand has a row for each token, which a matmul's weights do not.
  static bool has_tokens(const Node& node, size_t operand) {
    return operand == 0 || !is_product(node);
  }

  const TokenList& list_of(Tokens tokens) const {
    return tokens == Tokens::Labelled ? packing_.labelled : packing_.needed;
  }

  /// `shape`, with `rows` in place of the tokens. The rank stays, and so do all axes' numbers.
  static Shape packed_shape(Shape shape, int axes, int64_t rows) {
    std::fill_n(shape.begin(), axes, 1);
    shape[0] = rows;
    return shape;
  }

  /// The rebuilt `x`, for those tokens. `axes` are its reader's token axes, over which it may be
  /// broadcast.
  Value fetch(Value x, Tokens tokens, int axes = 0) const {
    const Value made = rebuilder_.latest(x.id());
    const Tokens have = facts_[x.id()].wanted;
    if (tokens == have) return made;
    if (tokens == Tokens::Padded) return reshape(gather(made, list_of(have).rows, 0), x.shape());
    const Value chosen = list_of(tokens).tokens;
    if (have == Tokens::Needed) return gather(made, gather(packing_.needed.rows, chosen, 0), 0);
    if (axes == 0) axes = token_axes(x.shape());
    const Shape packed = packed_shape(x.shape(), axes, chosen.size());
    const Value source = unbroadcast(made);
    if (element_count(std::span(source.shape()).first(axes)) == 1)
      return made.size(0) == 1 && x.node().op != Op::Broadcast ? source
                                                               : broadcast_to(source, packed);
    return gather(reshape(made, packed_shape(x.shape(), axes, batch_ * positions_)), chosen, 0);
  }

  void rebuild(const Node& node) {
    if (node.types.empty()) return;
    const Value y(graph_, node.first_result);
    const Tokens tokens = facts_[y.id()].wanted;
    if (tokens == Tokens::None || (tokens == Tokens::Padded && !rebuilder_.has_new_operand(node)))
      return;
    rebuilder_.work_for(node);
    const int axes = token_axes(y.shape());
    Values operands;
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      operands.push_back(fetch(y.operand(i), has_tokens(node, i) ? tokens : Tokens::Padded,
                               node.op == Op::Reshape ? 0 : axes));
    std::vector<Type> types = node.types;
    if (tokens != Tokens::Padded) {
      const TokenList& list = list_of(tokens);
      for (Type& type : types) type.shape = packed_shape(type.shape, axes, list.tokens.size());
      if (is_product(node))
        operands[0] = operands[0] * cast(unsqueeze(list.is_used, 1), operands[0].dtype());
    }
    rebuilder_.rebuild(node, node.op, operands, types);
  }

  Graph& graph_;
  const TokenPacking& packing_;
  int64_t batch_, positions_;
  std::vector<Facts> facts_;  // For each value that the graph had at first.
  Rebuilder rebuilder_;
};

}  // namespace

void pack_tokens(const TokenPacking& packing, const std::vector<Value*>& roots) {
  const TokenPacker packer(packing, roots);
}

}  // namespace onnxgrad::ir
