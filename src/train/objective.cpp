// Choosing a loss, and those that compare element by element.
#include "train/objective.hpp"

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "train/cross_entropy.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

// In the order of the variant.
constexpr std::array<std::string_view, std::variant_size_v<Loss>> kNames{
    "auto", "none", "cross_entropy", "binary_cross_entropy", "mse", "l1", "huber", "output"};

Value count_of(Graph& graph, int64_t count) {
  return scalar(graph, DType::Float64, static_cast<double>(count));
}

Score mean_of(Value losses) {
  return {sum_all(losses) / static_cast<double>(std::max<int64_t>(losses.size(), 1)),
          count_of(losses.graph(), losses.size()),
          {},
          {}};
}

/// Labels never broadcast. They may only have more or fewer axes of size 1.
Value targets_for(Value output, Value labels) {
  Shape wanted = output.shape();
  Shape given = labels.shape();
  std::erase(wanted, 1);
  std::erase(given, 1);
  if (wanted != given) {
    fail("the labels have the shape {}, but the output has {}", labels.shape(), output.shape());
  }
  return cast(reshape(labels, output.shape()), wide(output.dtype()));
}

Value sigmoid_operand(Value y) {
  return before_final(y, [](const Node& node) { return node.is(ScalarOp::Sigmoid); });
}

Score binary_cross_entropy(Value output, Value labels) {
  const Value targets = targets_for(output, labels);
  check_within(targets, 0, 1, "the label {} is not between 0 and 1");
  const Value peeled = sigmoid_operand(output);
  const Value logits = widen(peeled ? peeled : output);
  Score score = mean_of(maximum(logits, 0) - logits * targets + log1p(exp(-abs(logits))));
  score.correct = sum_all(cast(equal(logits > 0, targets > 0.5), DType::Float64));
  score.counted = score.weight;
  return score;
}

/// Two probabilities that add up to one, as scikit-learn's binary classifiers make them from a
/// sigmoid, are a softmax.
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

Loss choose_loss(Value output, Value labels) {
  if (sigmoid_operand(output)) return BinaryCrossEntropy{};
  if (final_softmax(output)) return CrossEntropy{};
  if (is_float(labels.dtype())) return MSE{};
  return output.size() == labels.size() &&
                 (output.rank() < 2 || contains(std::span(output.shape()).subspan(1), 1))
             ? Loss(BinaryCrossEntropy{})
             : Loss(CrossEntropy{});
}

void check_options(const Loss& loss) {
  if (const auto* options = std::get_if<CrossEntropy>(&loss)) {
    if (!(options->label_smoothing >= 0 && options->label_smoothing <= 1)) {
      fail("label_smoothing must be from 0 to 1, but is {}", options->label_smoothing);
    }
    if (options->shift < 0) fail("shift must not be negative, but is {}", options->shift);
  }
  if (const auto* options = std::get_if<Huber>(&loss);
      options != nullptr && !(options->delta > 0)) {
    fail("delta must be positive, but is {}", options->delta);
  }
}

}  // namespace

Loss loss_named(std::string_view name) {
  std::vector<std::string> names;
  for (const Loss& loss : std::initializer_list<Loss>{CrossEntropy{}, BinaryCrossEntropy{}, MSE{},
                                                      L1{}, Huber{}, AutomaticLoss{}}) {
    if (names.emplace_back(name_of(loss)) == name) return loss;
  }
  fail("there is no loss \"{}\": the choices are {}", name, quoted_list(names));
}

std::string_view name_of(const Loss& loss) { return kNames[loss.index()]; }

Objective::Objective(Loss loss, const onnx::GraphProto& graph) : loss_(std::move(loss)) {
  check_options(loss_);
  is_linear_classifier_ =
      std::ranges::count(graph.nodes, "LinearClassifier", &onnx::NodeProto::op_type) != 0;
  if (std::holds_alternative<NoLoss>(loss_)) return;
  std::visit(
      [&]<class Options>(const Options& options) {
        if constexpr (std::is_same_v<Options, Output>) {
          output_.name = options.name;
        } else if constexpr (!std::is_empty_v<Options>) {
          output_.name = options.output;
          labels_ = options.labels;
        }
      },
      loss_);
  const auto declared = std::ranges::find_if(graph.outputs, [&](const ValueInfo& info) {
    if (!output_.name.empty()) return info.name == output_.name;
    return is_float(info.dtype) || (info.dtype == DType::Undefined && graph.outputs.size() == 1);
  });
  const auto makes = [&](const onnx::NodeProto& node) {
    return contains(node.outputs, output_.name);
  };
  if (declared != graph.outputs.end()) {
    output_ = *declared;
  } else if (output_.name.empty()) {
    fail("it has no float output: name the tensor that the loss should read");
  } else if (std::ranges::none_of(graph.nodes, makes)) {
    std::vector<std::string> names;
    for (const ValueInfo& info : graph.outputs) names.push_back(info.name);
    fail("the loss reads \"{}\", which nothing in the graph makes: its outputs are {}",
         output_.name, quoted_list(names));
  }
}

Score Objective::build(Value output, Value labels, int64_t samples) {
  if (!is_float(output.dtype()))
    fail("the loss reads \"{}\", which is {}", output_.name, output.dtype());
  if (labels && labels.size() != output.size() &&
      (std::holds_alternative<AutomaticLoss>(loss_) ||
       std::holds_alternative<CrossEntropy>(loss_))) {
    output = as_softmax(output, is_linear_classifier_);
  }
  // A choice holds only once a batch has fitted it.
  Loss loss = std::holds_alternative<AutomaticLoss>(loss_) ? choose_loss(output, labels) : loss_;
  const std::string place = fmt::format("the {} loss on \"{}\"", name_of(loss), output_.name);
  output.graph().set_origin(place);
  const Score score = within(place, [&]() -> Score {
    if (auto* options = std::get_if<CrossEntropy>(&loss))
      return cross_entropy_score(*options, output_, output, labels);
    if (std::holds_alternative<BinaryCrossEntropy>(loss))
      return binary_cross_entropy(output, labels);
    if (std::holds_alternative<Output>(loss)) {
      return {mean_of(widen(output)).loss, count_of(output.graph(), samples), {}, {}};
    }
    const Value error = widen(output) - targets_for(output, labels);
    if (const auto* huber = std::get_if<Huber>(&loss)) {
      const double delta = huber->delta;
      return mean_of(
          select(abs(error) < delta, 0.5 * square(error), delta * (abs(error) - 0.5 * delta)));
    }
    return mean_of(std::holds_alternative<L1>(loss) ? abs(error) : square(error));
  });
  loss_ = std::move(loss);
  return score;
}

}  // namespace onnxgrad
