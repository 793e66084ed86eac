// Sequence and optional operators. A sequence is a list of values whose length is known, so it
// exists only during lowering.
#include <algorithm>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Values sequence_at(Node& node, size_t index) {
  const Value x = node.input(index);
  if (!is_list(x) || is_nothing(x)) fail("input {} must be a sequence", index);
  return elements_of(x);
}

Value sequence_of(Node& node, const Values& elements) {
  if (std::ranges::any_of(elements, is_list)) fail("the elements of a sequence must be tensors");
  return list(node.graph(), elements);
}

/// The position given by input `index`, which must be below `places`. The default is the last.
int64_t position(Node& node, size_t index, const Values& all, int64_t places) {
  const int64_t given = node.optional(index) ? node.known_integer(index) : places - 1;
  const int64_t place = given < 0 ? given + std::ssize(all) : given;
  if (place < 0 || place >= places)
    fail("position {} is out of range for a sequence of {}", given, all.size());
  return place;
}

Value insert(Node& node) {
  Values all = sequence_at(node, 0);
  all.insert(all.begin() + position(node, 2, all, std::ssize(all) + 1), node.input(1));
  return sequence_of(node, all);
}

Value erase(Node& node) {
  Values all = sequence_at(node, 0);
  all.erase(all.begin() + position(node, 1, all, std::ssize(all)));
  return sequence_of(node, all);
}

Value split_to_sequence(Node& node) {
  const Value x = node.input(0);
  const int axis = node.axis("axis", 0, x.rank());
  const bool drops = !node.flag("keepdims", true) && !node.optional(1);
  const Integers sizes = node.optional(1) ? node.known_integers(1) : Integers{1};
  const bool is_even = !node.optional(1) || node.input(1).rank() == 0;
  if (is_even && sizes[0] < 1) fail("split is {}, but must be at least 1", sizes[0]);
  Values pieces;
  int64_t start = 0;
  while (is_even ? start < x.size(axis) : pieces.size() < sizes.size()) {
    const int64_t length =
        is_even ? std::min(sizes[0], x.size(axis) - start) : sizes[pieces.size()];
    pieces.push_back(drops ? pick(x, axis, start) : slice(x, axis, start, length));
    start += length;
  }
  if (start != x.size(axis)) fail("cannot split axis {} of {} into {}", axis, x.shape(), sizes);
  return sequence_of(node, pieces);
}

Value concat_from_sequence(Node& node) {
  const Values all = sequence_at(node, 0);
  if (all.empty()) fail("the sequence is empty");
  const bool stacks = node.flag("new_axis");
  return (stacks ? stack : concat)(all, node.axis("axis", {}, all[0].rank() + (stacks ? 1 : 0)));
}

Values sequence_map(Node& node) {
  const size_t length = sequence_at(node, 0).size();
  std::vector<Values> columns(node.body("body").outputs.size());
  for (size_t i = 0; i < length; ++i) {
    Values arguments = node.all_inputs();
    for (Value& x : arguments) {
      if (!is_list(x)) continue;
      if (x.node().inputs.size() != length)
        fail("its sequences have the lengths {} and {}", length, x.node().inputs.size());
      x = x.operand(static_cast<int>(i));
    }
    const Values results = node.subgraph("body", arguments);
    for (size_t j = 0; j < results.size(); ++j) columns[j].push_back(results[j]);
  }
  Values outputs;
  for (const Values& column : columns) outputs.push_back(sequence_of(node, column));
  return outputs;
}

}  // namespace

void add_sequences(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, auto lower) {
    Operator& entry = registry.add(name, roles, lower);
    entry.takes_lists = entry.takes_compact = true;
  };
  add("SequenceEmpty", "s", [](Node& node) {
    node.attribute("dtype");
    return sequence_of(node, {});
  });
  add("SequenceConstruct", "d", [](Node& node) { return sequence_of(node, node.all_inputs()); });
  add("SequenceInsert", "dds", insert);
  add("SequenceErase", "ds", erase);
  add("SequenceAt", "ds", [](Node& node) {
    const Values all = sequence_at(node, 0);
    return all[position(node, 1, all, std::ssize(all))];
  });
  add("SequenceLength", "s",
      [](Node& node) { return reshape(node.constant({std::ssize(sequence_at(node, 0))}), {}); });
  add("ConcatFromSequence", "d", concat_from_sequence);
  add("SequenceMap", "d", sequence_map);
  registry.add("SplitToSequence", "ds", split_to_sequence);
  add("Optional", "d", [](Node& node) {
    node.attribute("type");
    return node.optional(0) ? node.input(0) : nothing(node.graph());
  });
  add("OptionalHasElement", "s", [](Node& node) {
    return scalar(node.graph(), DType::Bool,
                  node.optional(0) && !is_nothing(node.input(0)) ? 1 : 0);
  });
  add("OptionalGetElement", "d", [](Node& node) {
    if (is_nothing(node.input(0))) fail("the optional is empty");
    return node.input(0);
  });
}

}  // namespace onnxgrad::onnx
