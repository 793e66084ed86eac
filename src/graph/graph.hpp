// The graph IR: primitives in SSA form with static shapes, and Value, the handle to a result. One
// graph holds a whole training step. The functions in builders/ add its nodes, and the passes turn
// it into a schedule of kernel launches.
#pragma once

#include <deque>
#include <unordered_map>

#include "graph/primitives.hpp"

namespace onnxgrad::ir {

class Graph;
class PassTrace;

/// One result of one node. A default Value stands for "absent".
class Value {
 public:
  Value() = default;
  Value(Graph& graph, ValueId id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  Graph& graph() const { return *graph_; }
  ValueId id() const { return id_; }
  const Node& node() const;
  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  int64_t size() const { return element_count(shape()); }
  /// The size of one axis, counted from the end if negative.
  int64_t size(int axis) const { return shape()[normalize_axis(axis, rank())]; }

  /// An operand, and another result, of the node that makes this value.
  Value operand(int index) const { return {*graph_, node().inputs[index]}; }
  Value sibling(int index) const { return {*graph_, node().first_result + index}; }

 private:
  Graph* graph_ = nullptr;
  ValueId id_ = -1;
};

using Values = std::vector<Value>;

/// Computes one node's results from its operands. A graph needs one to fold constants.
using Evaluator = std::function<std::vector<Tensor>(const Node&, std::span<const Tensor>)>;

/// Nodes are only ever appended, so their order is a valid order of execution. Common subexpression
/// elimination (by hash-consing) and constant folding happen as they are added.
class Graph {
 public:
  explicit Graph(Evaluator evaluator = nullptr) : evaluator_(std::move(evaluator)) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Returns the first result. Builders check operands and work out `types`; this does not.
  Value add(Op op, const Values& inputs, std::vector<Type> types, Attributes attributes = {});

  /// The next input slot. `sample` is what the first run will be given.
  Value input(const Tensor& sample);
  Value state(const Tensor& storage);
  Value constant(const Tensor& tensor);
  /// The next output slot.
  void output(Value value);
  /// If `commit_if` is set and is false in a run, the state stays as it was.
  void assign(Value state, Value value);

  /// Marks the effect at this node index as dead, since nodes cannot be removed.
  void withdraw(size_t effect) { nodes_[effect].withdrawn = true; }

  /// The contents of `value` at compile time. Unless it is fixed, they are computed from the sample
  /// inputs, and a Guard node limits the program to runs in which they are the same.
  Tensor known(Value value);
  /// Whether `value` depends on no input and no state.
  bool is_fixed(Value value) const { return fixed_[producers_[value.id()]]; }

  const std::deque<Node>& nodes() const { return nodes_; }
  const Node& producer(ValueId id) const { return nodes_[producers_[id]]; }
  const Type& type(ValueId id) const { return producer(id).types[id - producer(id).first_result]; }
  int value_count() const { return static_cast<int>(producers_.size()); }
  const Evaluator& evaluator() const { return evaluator_; }

  /// An optional bool that predicates every later `assign`.
  Value commit_if;
  /// Set by token packing. See Launch::has_spare_rows.
  bool has_spare_rows = false;
  /// Which passes to skip, and where to dump the others. It may be null.
  std::shared_ptr<PassTrace> trace;

  /// Stamped on the nodes that are added from now on.
  Phase phase = Phase::Forward;
  std::shared_ptr<const std::string> origin;
  void set_origin(std::string text) { origin = std::make_shared<std::string>(std::move(text)); }

 private:
  Value append(Node node, bool fixed);
  bool folds(const Node& node) const;
  const Tensor& evaluate(ValueId id);
  std::vector<Tensor> evaluate(const Node& node);

  Evaluator evaluator_;
  std::deque<Node> nodes_;
  std::vector<bool> fixed_;     // For each node.
  std::vector<int> producers_;  // For each value.
  std::unordered_multimap<uint64_t, int> by_hash_;
  std::unordered_map<ValueId, Tensor> computed_;
  int input_count_ = 0;
  int output_count_ = 0;
};

inline const Node& Value::node() const { return graph_->producer(id_); }
inline const Type& Value::type() const { return graph_->type(id_); }

}  // namespace onnxgrad::ir
