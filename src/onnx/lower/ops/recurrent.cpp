// RNN, GRU and LSTM. The common forms of GRU and LSTM lower to one recurrence primitive for each
// direction. All other forms are unrolled over time.
#include "core/text.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// The operands of one direction. `size` is the hidden size.
struct Direction {
  int64_t index, size;
  /// X W^T plus the biases that can be added up front, as [time, batch, gates * size].
  Value projected;
  Value recurrence;  // [gates * size, size]
  Value late_bias;   // GRU: the candidate's recurrent bias, if it lies inside the reset gate.
  std::vector<std::function<Value(Value)>> activations;

  Value gate(Value all, int64_t which) const { return slice(all, -1, which * size, size); }
  Value recur(Value hidden, int64_t first, int64_t gates) const {
    return matmul(hidden, transpose_matrix(slice(recurrence, 0, first * size, gates * size)));
  }
};

/// One time step: maps its projected input and the states to the new states, of which the first is
/// the output.
using Cell = std::function<Values(const Direction&, Value, const Values&)>;

/// All time steps as one primitive, from the projected inputs, the initial states, and a mask of
/// the steps within each sample's length.
using Whole = Recurred (*)(const Direction&, Value, const Values&, Value);

struct Kind {
  int64_t gates;
  size_t states;
  std::vector<std::string> activations;
  Cell cell;
  bool has_late_bias = false;
  Whole whole = nullptr;  // Supports only the default activations. Null forces unrolling.
};

/// Hands out the node's alphas and betas, in order, to the activations that take them.
class Activations {
 public:
  explicit Activations(Node& node)
      : node_(node),
        alphas_(node.numbers("activation_alpha")),
        betas_(node.numbers("activation_beta")) {
    if (node.proto().find("clip") != nullptr) limit = node.number("clip");
  }

  std::function<Value(Value)> next(const std::string& given) {
    const auto named = std::ranges::find_if(
        kKnown, [&](const Known& known) { return lowercase(known.name) == lowercase(given); });
    if (named == kKnown.end()) fail("the activation \"{}\" is not supported", given);
    NodeAttributes attributes;
    if (named->numbers > 0 && next_alpha_ < alphas_.size())
      attributes["alpha"] = alphas_[next_alpha_++];
    if (named->numbers > 1 && next_beta_ < betas_.size()) attributes["beta"] = betas_[next_beta_++];
    return [this, name = std::string_view(named->name), attributes](Value x) {
      if (limit) x = clamp(x, -*limit, *limit);
      const auto number = [&](const char* key, double fallback) {
        return attributes.contains(key) ? std::get<double>(attributes.at(key)) : fallback;
      };
      if (name == "Affine") return x * number("alpha", 1) + number("beta", 0);
      if (name == "ScaledTanh") return number("alpha", 1) * tanh(x * number("beta", 1));
      NodeProto inner = make_node(name, {"x"}, {"y"}, attributes);
      return node_.lowering().lower_inner(inner, {x})[0];
    };
  }

  std::optional<double> limit;

 private:
  struct Known {
    const char* name;
    int numbers;
  };
  static constexpr std::array<Known, 11> kKnown{{{"Sigmoid", 0},
                                                 {"Tanh", 0},
                                                 {"Relu", 0},
                                                 {"Softplus", 0},
                                                 {"Softsign", 0},
                                                 {"LeakyRelu", 1},
                                                 {"ThresholdedRelu", 1},
                                                 {"Elu", 1},
                                                 {"HardSigmoid", 2},
                                                 {"Affine", 2},
                                                 {"ScaledTanh", 2}}};

  Node& node_;
  std::vector<double> alphas_, betas_;
  size_t next_alpha_ = 0, next_beta_ = 0;
};

/// Returns all outputs, and leaves the last states in `states`.
Value unroll(const Kind& kind, const Direction& direction, bool reverse, Value lengths,
             Values& states) {
  const int64_t steps = direction.projected.size(0);
  Values outputs(steps);
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t time = reverse ? steps - 1 - done : done;
    Values next = kind.cell(direction, pick(direction.projected, 0, time), states);
    outputs[time] = next[0];
    if (lengths) {
      const Value inside = unsqueeze(lengths, 1) > static_cast<double>(time);
      outputs[time] = select(inside, next[0], 0);
      for (size_t i = 0; i < next.size(); ++i) next[i] = select(inside, next[i], states[i]);
    }
    states = next;
  }
  if (steps > 0) return stack(outputs, 0);
  return full(states[0].graph(), {states[0].dtype(), {0, states[0].size(0), direction.size}}, 0);
}

/// As `unroll`, but with the recurrence primitive.
Value recur_at_once(const Kind& kind, const Direction& direction, bool reverse, Value lengths,
                    Values& states) {
  const auto ordered = [&](Value all) { return all && reverse ? flip(all, 0) : all; };
  const int64_t steps = direction.projected.size(0);
  const Value time = count_up(states[0].graph(), steps, DType::Int64, 2);
  const Value length = lengths ? unsqueeze(cast(lengths, DType::Int64), 1) : Value();
  const Recurred result = kind.whole(direction, ordered(direction.projected), states,
                                     ordered(lengths ? time < length : Value()));
  if (states.size() > 1 && lengths && !reverse) {
    const Value last = sum(select(equal(time + 1, length), result.hidden, 0), {0});
    states[0] = select(equal(length, 0), states[0], squeeze(last, 0));
  } else {
    states[0] = pick(result.hidden, 0, steps - 1);
  }
  states.back() = result.last_cell;
  return ordered(result.hidden);
}

Values recurrent(Node& node, const Kind& kind) {
  const bool batch_first = node.flag("layout");
  const auto swapped = [&](Value x) { return batch_first ? move_axis(x, 0, 1) : x; };
  if (node.input(0).rank() != 3)
    fail("X must have 3 axes, but its shape is {}", node.input(0).shape());
  const Value x = swapped(node.input(0));
  const size_t way = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = way == 2 ? 2 : 1;
  const int64_t size = node.integer("hidden_size", node.input(2).size(-1));
  if (size != node.input(2).size(-1))
    fail("hidden_size is {}, but R has the shape {}", size, node.input(2).shape());
  const int64_t width = kind.gates * size;
  node.shaped(1, {directions, width, x.size(2)});
  node.shaped(2, {directions, width, size});
  if (node.optional(3)) node.shaped(3, {directions, 2 * width});
  const Value lengths = node.optional(4);
  if (lengths) {
    node.shaped(4, {x.size(1)});
    check_within(lengths, 0, static_cast<double>(x.size(0)),
                 fmt::format("a length of {{}} is out of range for {} steps", x.size(0)));
  }
  Activations activations(node);
  const Attribute* chosen = node.attribute("activations");
  const size_t count = kind.activations.size();
  if (chosen != nullptr && chosen->texts.size() < directions * count) {
    fail("it needs {} activations, but names {}", directions * count, chosen->texts.size());
  }
  node.attribute("output_sequence");
  std::vector<Values> results(1 + kind.states);
  for (int64_t index = 0; index < directions; ++index) {
    const bool reverse = way == 1 || index == 1;
    Direction direction{index,
                        size,
                        matmul(x, transpose_matrix(pick(node.input(1), 0, index))),
                        pick(node.input(2), 0, index),
                        kind.has_late_bias ? full(x.graph(), {x.dtype(), {size}}, 0) : Value(),
                        {}};
    if (node.optional(3)) {
      const Value both = pick(node.input(3), 0, index);
      const Value early = slice(both, 0, 0, width);
      const Value late = slice(both, 0, width, width);
      const int64_t apart = kind.has_late_bias ? size : 0;
      direction.projected =
          direction.projected + (early + pad_axis(slice(late, 0, 0, width - apart), 0, 0, apart));
      if (kind.has_late_bias) direction.late_bias = direction.gate(late, 2);
    }
    bool plain = kind.whole != nullptr && !activations.limit && x.size(0) > 0;
    for (size_t i = 0; i < count; ++i) {
      const std::string& name =
          chosen != nullptr ? chosen->texts[index * count + i] : kind.activations[i];
      direction.activations.push_back(activations.next(name));
      plain = plain && name == kind.activations[i];
    }
    Values states;
    for (size_t i = 0; i < kind.states; ++i) {
      const Value given =
          node.optional(5 + i) ? swapped(node.input(5 + i)) : scalar(x.graph(), x.dtype(), 0);
      states.push_back(pick(broadcast_to(given, {directions, x.size(1), size}), 0, index));
    }
    // In reverse, the masked steps past a sample's length come first, and the LSTM primitive would
    // lose a nonzero initial hidden state over them.
    if (kind.states > 1 && lengths && reverse && uniform_value(states[0]) != 0) plain = false;
    results[0].push_back(
        (plain ? recur_at_once : unroll)(kind, direction, reverse, lengths, states));
    for (size_t i = 0; i < kind.states; ++i) results[i + 1].push_back(states[i]);
  }
  Values outputs{batch_first ? move_axis(stack(results[0], 2), 0, 1) : stack(results[0], 1)};
  for (size_t i = 1; i < results.size(); ++i) outputs.push_back(swapped(stack(results[i], 0)));
  return outputs;
}

Values simple_rnn(Node& node) {
  const Cell cell = [](const Direction& d, Value x, const Values& states) {
    return Values{d.activations[0](x + d.recur(states[0], 0, 1))};
  };
  return recurrent(node, {1, 1, {"Tanh"}, cell});
}

Values gru(Node& node) {
  const bool resets_product = node.flag("linear_before_reset");
  const Cell cell = [&](const Direction& d, Value x, const Values& states) {
    const Value hidden = states[0];
    const Value product = d.recur(hidden, 0, resets_product ? 3 : 2);
    const Value update = d.activations[0](d.gate(x, 0) + d.gate(product, 0));
    const Value reset = d.activations[0](d.gate(x, 1) + d.gate(product, 1));
    const Value memory =
        resets_product ? reset * (d.gate(product, 2) + d.late_bias) : d.recur(reset * hidden, 2, 1);
    const Value candidate = d.activations[1](d.gate(x, 2) + memory);
    return Values{candidate + update * (hidden - candidate)};
  };
  const Whole whole = [](const Direction& d, Value x, const Values& states, Value counts) {
    return ir::gru(x, d.recurrence, d.late_bias, states[0], counts);
  };
  return recurrent(
      node, {3, 1, {"Sigmoid", "Tanh"}, cell, resets_product, resets_product ? whole : nullptr});
}

Values long_short_term_memory(Node& node) {
  const bool coupled = node.flag("input_forget");
  const Value peepholes = node.optional(7);
  const Cell cell = [&](const Direction& d, Value x, const Values& states) {
    const Value total = x + d.recur(states[0], 0, 4);
    const auto gate = [&](int64_t which, Value seen) {
      const Value sum = d.gate(total, which);
      return d.activations[0](peepholes ? sum + d.gate(pick(peepholes, 0, d.index), which) * seen
                                        : sum);
    };
    const Value input = gate(0, states[1]);
    const Value forget = coupled ? 1 - input : gate(2, states[1]);
    const Value state = forget * states[1] + input * d.activations[1](d.gate(total, 3));
    return Values{gate(1, state) * d.activations[2](state), state};
  };
  const Whole whole = [](const Direction& d, Value x, const Values& states, Value counts) {
    return lstm(x, d.recurrence, states[0], states[1], counts);
  };
  return recurrent(
      node,
      {4, 2, {"Sigmoid", "Tanh", "Tanh"}, cell, false, coupled || peepholes ? nullptr : whole});
}

}  // namespace

void add_recurrent(Registry& registry) {
  registry.add("RNN", "dwwwsd", simple_rnn);
  registry.add("GRU", "dwwwsd", gru);
  registry.add("LSTM", "dwwwsddw", long_short_term_memory);
}

}  // namespace onnxgrad::onnx
