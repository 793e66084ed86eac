// Pattern-matches final activations, finds the class axis, and builds the loss for class indices
// and for class probabilities.
#include "train/losses/cross_entropy.hpp"

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "graph/builders/labels.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

bool keeps_places(const Node& node) { return node.op == Op::Proxy || node.is(ScalarOp::Cast); }

bool passes_through(const Node& node) {
  return node.op == Op::Reshape || node.op == Op::Transpose || keeps_places(node);
}

bool is_softmax(const Node& node) { return node.op == Op::Softmax || node.op == Op::LogSoftmax; }

/// Where the axis of the final softmax lies in `y`, if it is still one axis.
std::optional<int> softmax_axis(Value y) {
  if (is_softmax(y.node())) return y.rank() - 1;
  const Value x = y.operand(0);
  const std::optional<int> axis = softmax_axis(x);
  if (!axis || keeps_places(y.node())) return axis;
  if (y.node().op == Op::Transpose) return inverse(y.node().get<Axes>())[*axis];
  for (int own = 0; own < y.rank(); ++own) {
    if (y.size(own) == x.size(*axis) && row_major(y.shape())[own] == row_major(x.shape())[*axis])
      return own;
  }
  return std::nullopt;
}

/// Matches `terms / total` as exp(x) / sum(exp(x)) along one axis, or as 1 / (1 + exp(x)), and
/// returns the softmax or sigmoid. Else it is absent.
Value activation_of_quotient(Value terms, Value total) {
  total = unbroadcast(total);
  if (uniform_value(terms) == 1 && total.node().is(ScalarOp::Add)) {
    for (const int one : {0, 1}) {
      if (uniform_value(total.operand(one)) == 1 && total.operand(1 - one).node().is(ScalarOp::Exp))
        return sigmoid(-total.operand(1 - one).operand(0));
    }
  }
  const Shape shape = total.shape();
  while (total.node().op == Op::Reshape) total = total.operand(0);
  if (!terms.node().is(ScalarOp::Exp) || total.node().op != Op::Reduce ||
      total.node().get<Combiner>() != Combiner::Sum || total.operand(0).id() != terms.id() ||
      total.shape() != shape)
    return {};
  const Axes axes = reduced_axes(terms.shape(), shape);
  return axes.size() == 1 ? softmax(terms.operand(0), axes[0]) : Value();
}

/// `y` in terms of a softmax or sigmoid primitive, if it spells one out. Else it is absent.
Value raised_activation(Value y) {
  const Node& node = y.node();
  if (node.is(ScalarOp::Div)) return activation_of_quotient(y.operand(0), y.operand(1));
  for (int side = 0; node.is(ScalarOp::Mul) && side < 2; ++side) {
    const Value inverse = unbroadcast(y.operand(side));
    if (inverse.node().is(ScalarOp::Div) && uniform_value(inverse.operand(0)) == 1)
      return activation_of_quotient(y.operand(1 - side), inverse.operand(1));
  }
  if (node.is(ScalarOp::Exp) &&
      before_final(y.operand(0), [](const Node& each) { return each.op == Op::LogSoftmax; }))
    return softmax(y.operand(0), softmax_axis(y.operand(0)).value_or(-1));
  // Keras keeps probabilities a little away from 0 and 1.
  if (node.is(ScalarOp::Clamp) && uniform_value(y.operand(1)).value_or(1) <= 1e-3 &&
      uniform_value(y.operand(2)).value_or(0) >= 1 - 1e-3) {
    const Value inner = with_final_activation(y.operand(0));
    const auto gives_probabilities = [](const Node& each) {
      return each.op == Op::Softmax || each.is(ScalarOp::Sigmoid);
    };
    return before_final(inner, gives_probabilities) ? inner : Value();
  }
  const Value inner = passes_through(node) ? raised_activation(y.operand(0)) : Value();
  if (!inner || keeps_places(node)) return inner;
  return node.op == Op::Reshape ? reshape(inner, y.shape()) : transpose(inner, node.get<Axes>());
}

/// Whether `labels` are one class index for each position, perhaps with a class axis of size 1.
bool fits_indices(Shape shape, int axis, const Shape& labels) {
  shape[axis] = 1;
  if (shape == labels) return true;
  shape.erase(shape.begin() + axis);
  return shape == labels;
}

int find_class_axis(const ValueInfo& declared, const Shape& shape, const Shape& labels) {
  const auto rank = static_cast<int>(shape.size());
  Axes fitting;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape == labels || fits_indices(shape, axis, labels)) fitting.push_back(axis);
  }
  if (fitting.empty())
    fail("the labels have the shape {}, which does not fit the output {}", labels, shape);
  const auto prefer = [&](const auto& is_likely) {
    if (std::ranges::any_of(fitting, is_likely)) std::erase_if(fitting, std::not_fn(is_likely));
  };
  if (declared.shape && std::ssize(*declared.shape) == rank) {
    prefer([&](int axis) { return std::holds_alternative<int64_t>((*declared.shape)[axis]); });
  }
  prefer([](int axis) { return axis != 0; });
  prefer([&](int axis) { return shape[axis] != 1; });
  if (fitting.size() > 1) {
    fail("the classes of the output {} could lie along any of the axes {}: say which with `axis`",
         shape, fitting);
  }
  if (fitting[0] == 0 && rank > 1) {
    fail(
        "the labels have the shape {}, which fits the output {} only if axis 0 holds the classes: "
        "if it does, say so with `axis`",
        labels, shape);
  }
  return fitting[0];
}

Value best_class(Value scores) {
  return squeeze(arg_reduce(Combiner::Max, scores, scores.rank() - 1), -1);
}

Value class_weights(const OptionValues& options, Value logits) {
  if (options.numbers("weight").empty()) return {};
  if (std::ssize(options.numbers("weight")) != logits.size(-1)) {
    fail("there are {} classes, but {} weights", logits.size(-1), options.numbers("weight").size());
  }
  return logits.graph().constant(
      Tensor::from({logits.size(-1)}, options.numbers("weight")).astype(wide(logits.dtype())));
}

/// For each position, -sum over classes of weights * shares * log_softmax(logits), where `shares`
/// are the target probabilities.
Value soft_loss(Value logits, Value shares, Value weights) {
  if (weights) shares = shares * weights;
  const Value terms = select(equal(shares, 0), 0, shares * log_softmax(widen(logits), -1));
  return -squeeze(sum(terms, {logits.rank() - 1}), -1);
}

/// Adds what an evaluation measures. `logits` have their classes last.
Score with_task(Score score, Value logits, Value losses) {
  score.task =
      logits.rank() == 4 && losses.size() > logits.size(0) ? "segmentation" : "classification";
  score.of_samples = mean_of_each(losses, logits.size(0));
  if (logits.rank() == 2 && logits.size(1) == 2) {
    const Value wide = cast(logits, DType::Float32);
    score.observed = {slice(wide, 1, 1, 1) - slice(wide, 1, 0, 1),
                      unsqueeze(cast(score.actual, DType::Float32), 1)};
  }
  return score;
}

Score with_probabilities(const OptionValues& options, Value logits, Value labels) {
  if (options.integer("shift") != 0) fail("shift needs class indices as labels");
  Value shares = cast(labels, wide(logits.dtype()));
  check_within(shares, 0, 1, "the labels have the output's shape, but {} is not a probability");
  const double smoothing = options.number("label_smoothing");
  shares = shares * (1 - smoothing) + smoothing / static_cast<double>(logits.size(-1));
  const Value losses = soft_loss(logits, shares, class_weights(options, logits));
  const Value positions =
      scalar(logits.graph(), DType::Float64, static_cast<double>(losses.size()));
  return with_task({sum_all(losses) / static_cast<double>(std::max<int64_t>(losses.size(), 1)),
                    positions, best_class(logits), best_class(labels)},
                   logits, losses);
}

Score with_indices(const OptionValues& options, Value logits, Value given) {
  Graph& graph = logits.graph();
  if (is_float(given.dtype())) {
    check_within(select(equal(given, floor(given)), 0, given), 0, 0,
                 "the label {} is not a class index");
  }
  given = reshape(cast(given, DType::Int64), {logits.shape().begin(), logits.shape().end() - 1});
  if (options.integer("shift") != 0) {
    if (given.rank() < 2)
      fail("shift needs labels with an axis of positions, but they are {}", given.shape());
    // Shift the labels, since the logits are far larger.
    std::vector<int64_t> before(given.rank(), 0);
    std::vector<int64_t> after = before;
    after.back() = std::min(options.integer("shift"), given.size(-1));
    before.back() = -after.back();
    given = pad(given, before, after,
                scalar(graph, DType::Int64, static_cast<double>(options.integer("ignore_index"))));
  }
  const DType dtype = wide(logits.dtype());
  const Value weights = class_weights(options, logits);
  const Labels labels =
      checked_labels(given, logits.size(-1), options.integer("ignore_index"), weights, dtype);
  Value losses = labels.weigh(cross_entropy(logits, labels.classes).loss);
  if (const double smoothing = options.number("label_smoothing"); smoothing != 0) {
    const Value share = scalar(graph, dtype, smoothing / static_cast<double>(logits.size(-1)));
    losses = losses * (1 - smoothing) + select(labels.valid, soft_loss(logits, share, weights), 0);
  }
  const Value total = sum_all(labels.weights);
  return with_task({sum_all(losses) / select(equal(total, 0), 1, total), total, best_class(logits),
                    select(labels.valid, labels.classes, -1)},
                   logits, losses);
}

}  // namespace

Value before_final(Value y, const std::function<bool(const Node&)>& matches) {
  const Node& node = y.node();
  if (matches(node)) return y.operand(0);
  const Value inner = passes_through(node) ? before_final(y.operand(0), matches) : Value();
  if (!inner || keeps_places(node)) return inner;
  return node.op == Op::Reshape ? reshape(inner, y.shape()) : transpose(inner, node.get<Axes>());
}

Value with_final_activation(Value y) {
  const Value raised = raised_activation(y);
  return raised ? raised : y;
}

std::optional<Logits> final_softmax(Value y) {
  const Value logits = before_final(y, is_softmax);
  if (!logits) return std::nullopt;
  const std::optional<int> axis = softmax_axis(y);
  if (!axis) fail("the output is a softmax whose classes no longer lie along one axis");
  return Logits{logits, *axis};
}

Value as_softmax(Value output, bool has_opposite_logits) {
  if (output.rank() != 2 || output.size(1) != 2) return output;
  if (const Value logits = sigmoid_operand(output); logits && has_opposite_logits)
    return softmax(logits * 0.5, 1);
  if (output.node().op != Op::Assemble || output.node().inputs.size() != 3 ||
      output.operand(2).size(1) != 1)
    return output;
  const Value against = output.operand(1), logit = sigmoid_operand(output.operand(2));
  const bool complements = against.node().is(ScalarOp::Sub) &&
                           uniform_value(against.operand(0)) == 1 &&
                           against.operand(1).id() == output.operand(2).id();
  return logit && complements ? softmax(pad_axis(logit, 1, 1, 0), 1) : output;
}

Value class_logits(Value output, int axis) {
  output = as_softmax(with_final_activation(output), false);
  if (const std::optional<Logits> peeled = final_softmax(output))
    return widen(move_axis(peeled->value, peeled->axis, -1));
  const Value peeled = sigmoid_operand(output),
              logits = widen(move_axis(peeled ? peeled : output, axis, -1));
  if (logits.size(-1) == 1)
    return pad_axis(logits, logits.rank() - 1, 1, 0);  // A sigmoid is a softmax against 0.
  return peeled ? -softplus(-logits) : logits;
}

Score cross_entropy_score(const LossInputs& given) {
  OptionValues& options = given.options;
  const ValueInfo& declared = given.declared;
  Value output = given.output, labels = given.labels;
  if (const std::optional<Logits> peeled = final_softmax(output)) {
    if (options.has("axis") &&
        normalize_axis(options.integer("axis"), output.rank()) != peeled->axis) {
      fail("axis is {}, but the final softmax is along axis {}", options.integer("axis"),
           peeled->axis);
    }
    output = peeled->value;
    options["axis"] = peeled->axis;
  }
  if (!options.has("axis"))
    options["axis"] = find_class_axis(declared, output.shape(), labels.shape());
  const int axis = normalize_axis(options.integer("axis"), output.rank());
  if (output.size(axis) < 2 || (output.rank() == 1 && labels.rank() == 1 &&
                                is_integer(labels.dtype()) && labels.size() > 1)) {
    fail(
        "the output {} has only one value for each sample, so its loss would always be 0: use "
        "binary_cross_entropy",
        output.shape());
  }
  const Value logits = move_axis(output, axis, -1);
  if (labels.shape() == output.shape())
    return with_probabilities(options, logits, move_axis(labels, axis, -1));
  if (!fits_indices(output.shape(), axis, labels.shape())) {
    fail(
        "the labels have the shape {}, which does not fit the output {} with classes along axis {}",
        labels.shape(), output.shape(), axis);
  }
  return with_indices(options, logits, labels);
}

}  // namespace onnxgrad
