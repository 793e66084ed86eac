// Adding nodes: merging equal ones, folding constants, and computing values for guards.
#include "graph/graph.hpp"

#include "core/device_copy.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/random.hpp"
#include "graph/builders/elementwise.hpp"

namespace onnxgrad::ir {
namespace {

// A larger result, such as a mask for long sequences, is cheaper to compute at each step than to
// keep in every cached program.
constexpr int64_t kLargestFolded = 1 << 16;

uint64_t hash_of(const Node& node) {
  auto hash = static_cast<uint64_t>(node.op);
  const auto mix = [&](auto word) { hash = random_bits(hash, static_cast<uint64_t>(word)); };
  for (const ValueId input : node.inputs) mix(input);
  for (const Type& type : node.types) {
    for (const int64_t size : type.shape) mix(size);
  }
  if (node.op == Op::Slice) {
    for (const int64_t start : node.get<Regions>()[0].starts) mix(start);
  } else if (node.op == Op::Constant) {
    const Tensor& tensor = node.get<Stored>().tensor;
    if (tensor.size() <= Stored::kSmall) {
      mix(std::hash<std::string_view>()({tensor.data<char>(), tensor.bytes()}));
    } else {
      mix(reinterpret_cast<uintptr_t>(DeviceCopy::identity_of(tensor)));
    }
  }
  return hash;
}

Tensor view_of(const Node& node, const Tensor& source) {
  const Shape& shape = node.types[0].shape;
  if (auto placement = place_view(node, source.shape(), source.strides())) {
    return source.view(shape, std::move(placement->strides), placement->offset);
  }
  return source.clone().view(shape, row_major(shape));
}

// Shape arithmetic is mostly Concat, which is too frequent to compile a program for.
Tensor assembled(const Node& node, std::span<const Tensor> operands) {
  Tensor result(node.types[0].dtype, node.types[0].shape);
  result.copy_from(operands[0].view(result.shape(), Strides(result.rank(), 0)));
  for (size_t i = 1; i < operands.size(); ++i) {
    const Placement place = place_region(node.get<Regions>()[i - 1], result.strides());
    result.view(operands[i].shape(), place.strides, place.offset).copy_from(operands[i]);
  }
  return result;
}

}  // namespace

Value Graph::add(Op op, const Values& inputs, std::vector<Type> types, Attributes attributes) {
  Node node{op, {}, std::move(attributes), std::move(types), 0, phase, origin};
  for (const Type& type : node.types) check_shape(type.shape);
  bool fixed = op != Op::Input && op != Op::State && op != Op::Proxy && op != Op::List;
  // The gradient of a loop that fills an array is a chain of scatters. Folded, each would keep a
  // copy of the whole array, where a program runs them in place.
  fixed = fixed && !(op == Op::Scatter && phase == Phase::Backward);
  node.inputs.reserve(inputs.size());
  for (const Value input : inputs) {
    node.inputs.push_back(input.id());
    fixed = fixed && is_fixed(input);
  }
  if (op == Op::Input || op == Op::State || op == Op::Output) return append(std::move(node), false);
  if (op != Op::Constant && node.types.size() == 1 && element_count(node.types[0].shape) == 0) {
    return constant(Tensor(node.types[0].dtype, node.types[0].shape));
  }
  if (fixed && folds(node)) return constant(evaluate(node)[0]);

  const uint64_t hash = hash_of(node);
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    const Node& other = nodes_[entry->second];
    if (other.op == op && other.inputs == node.inputs && other.types == node.types &&
        other.attributes == node.attributes) {
      return other.types.empty() ? Value() : Value(*this, other.first_result);
    }
  }
  by_hash_.emplace(hash, nodes_.size());
  return append(std::move(node), fixed);
}

Value Graph::append(Node node, bool fixed) {
  if (nodes_.size() % 64 == 0) poll_interrupt();
  node.first_result = value_count();
  producers_.insert(producers_.end(), node.types.size(), static_cast<int>(nodes_.size()));
  fixed_.push_back(fixed);
  const Node& added = nodes_.emplace_back(std::move(node));
  return added.types.empty() ? Value() : Value(*this, added.first_result);
}

bool Graph::folds(const Node& node) const {
  // A Broadcast stays, so that builders can see how few distinct elements it has.
  if (!evaluator_ || node.inputs.empty() || node.types.size() != 1 || node.op == Op::Broadcast) {
    return false;
  }
  const auto small = [](const Type& type) { return element_count(type.shape) <= kLargestFolded; };
  const auto cheap = [&](ValueId id) { return producer(id).op == Op::Constant || small(type(id)); };
  return std::ranges::all_of(node.inputs, cheap) && (is_view(node.op) || small(node.types[0]));
}

Value Graph::input(const Tensor& sample) {
  const Value value = add(Op::Input, {}, {{sample.dtype(), sample.shape()}}, Slot{input_count_++});
  computed_[value.id()] = sample;
  return value;
}

Value Graph::state(const Tensor& storage) {
  return add(Op::State, {}, {{storage.dtype(), storage.shape()}}, Stored{storage});
}

Value Graph::constant(const Tensor& tensor) {
  return add(Op::Constant, {}, {{tensor.dtype(), tensor.shape()}},
             Stored{tensor.size() <= Stored::kSmall ? tensor.contiguous() : tensor});
}

void Graph::output(Value value) { add(Op::Output, {value}, {}, Slot{output_count_++}); }

void Graph::assign(Value state, Value value) {
  if (state.node().op != Op::State || state.type() != value.type()) {
    fail("cannot assign {} {} to {} {}", value.dtype(), value.shape(), state.dtype(),
         state.shape());
  }
  if (state.id() != value.id())
    add(Op::Assign, {state, commit_if ? select(commit_if, value, state) : value}, {});
}

Tensor Graph::known(Value value) {
  if (value.node().op == Op::List) fail("it needs a tensor, but got a sequence or an optional");
  Tensor elements = evaluate(value.id());
  if (is_fixed(value)) return elements.contiguous();
  elements = elements.clone();  // A sample is the caller's memory.
  add(Op::Guard, {value}, {}, Stored{elements});
  return elements;
}

const Tensor& Graph::evaluate(ValueId id) {
  // Results are cached, so unrolling a loop that tests its condition in every iteration computes
  // each iteration once.
  std::vector<ValueId> pending{id};
  while (!pending.empty()) {
    if (computed_.contains(pending.back())) {
      pending.pop_back();
      continue;
    }
    const Node& node = producer(pending.back());
    const size_t before = pending.size();
    for (const ValueId input : node.inputs) {
      if (!computed_.contains(input)) pending.push_back(input);
    }
    if (pending.size() > before) continue;
    ValueId result = node.first_result;
    for (Tensor& tensor : evaluate(node)) computed_[result++] = std::move(tensor);
  }
  return computed_.at(id);
}

std::vector<Tensor> Graph::evaluate(const Node& node) {
  if (node.op == Op::Constant || node.op == Op::State) return {node.get<Stored>().tensor};
  std::vector<Tensor> operands;
  operands.reserve(node.inputs.size());
  for (const ValueId input : node.inputs) operands.push_back(evaluate(input));
  if (is_view(node.op)) return {view_of(node, operands[0])};
  if (node.op == Op::Assemble) return {assembled(node, operands)};
  return evaluator_(node, operands);
}

}  // namespace onnxgrad::ir
