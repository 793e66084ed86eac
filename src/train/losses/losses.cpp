// Every kind of loss: the short ones' functions, and the table of all with their options. To add
// one, write the function and the entry here, and run `make generated`. The command line, C, C++
// and Python then all have it.
#include "train/losses/losses.hpp"

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "tasks/task_losses.hpp"
#include "train/losses/contrastive.hpp"
#include "train/losses/cross_entropy.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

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

/// As a matrix with a row for each sample, if it has at most two axes. Else it is one column.
Value as_columns(Value x) {
  const int64_t columns = x.rank() == 2 ? x.size(1) : 1;
  return reshape(cast(x, DType::Float32), {x.size() / std::max<int64_t>(columns, 1), columns});
}

Score binary_cross_entropy(const LossInputs& given) {
  const Value output = given.output, labels = given.labels;
  const Value targets = targets_for(output, labels);
  check_within(targets, 0, 1, "the label {} is not between 0 and 1");
  const Value peeled = sigmoid_operand(output);
  const Value logits = widen(peeled ? peeled : output);
  Value losses = maximum(logits, 0) - logits * targets + log1p(exp(-abs(logits)));
  Score score = mean_of(losses);
  if (const std::vector<double> weight = given.options.numbers("weight"); !weight.empty()) {
    if (weight.size() != 2) fail("there are 2 classes, no and yes, but {} weights", weight.size());
    losses = weight[0] * (1 - targets) * softplus(logits) + weight[1] * targets * softplus(-logits);
    score.weight = sum_all(weight[0] * (1 - targets) + weight[1] * targets);
    score.loss = sum_all(losses) / select(equal(score.weight, 0), 1, score.weight);
  }
  score.predicted = cast(logits > 0, DType::Int64);
  score.actual = cast(targets > 0.5, DType::Int64);
  score.of_samples = mean_of_each(losses, given.samples);
  const bool is_single = logits.size() == given.samples;
  score.task = logits.rank() == 2 && !is_single                          ? "multi-label"
               : logits.rank() == 4 && logits.size(1) == 1 && !is_single ? "segmentation"
                                                                         : "classification";
  if (is_single || logits.rank() == 2)
    score.observed = {as_columns(logits), as_columns(score.actual)};
  return score;
}

/// A regression's score, from the loss that `of_error` gives for each element.
Score regression_score(const LossInputs& given, const std::function<Value(Value)>& of_error) {
  const Value output = widen(given.output), targets = targets_for(given.output, given.labels);
  const Value losses = of_error(output - targets);
  Score score = mean_of(losses);
  score.task = "regression";
  score.observed = {as_columns(output), as_columns(targets)};
  score.of_samples = mean_of_each(losses, given.samples);
  return score;
}

Score mse(const LossInputs& given) { return regression_score(given, square); }

Score l1(const LossInputs& given) {
  return regression_score(given, [](Value error) { return abs(error); });
}

Score huber(const LossInputs& given) {
  return regression_score(given, [delta = given.options.number("delta")](Value error) {
    return select(abs(error) < delta, 0.5 * square(error), delta * (abs(error) - 0.5 * delta));
  });
}

/// The two options of every loss that compares an output with labels, and then its `own`.
std::vector<Option> comparing(std::vector<Option> own = {}) {
  own.insert(own.begin(), {{"output",
                            Option::Text,
                            "",
                            "The tensor that the loss reads. By default, the first float output.",
                            {.key = "loss-output"}},
                           {"labels", Option::Text, "labels",
                            "The labels' key in a batch or a file of arrays."}});
  return own;
}

Option class_weights_option() {
  return {"weight",
          Option::Numbers,
          std::vector<double>(),
          "A weight for each class.",
          {.key = "class-weight"}};
}

/// The options of the losses that take class indices, and then their `own`.
std::vector<Option> on_classes(std::vector<Option> own = {}) {
  own.insert(own.begin(), {{"ignore_index", Option::Integer, kIgnoredLabel, "A label to skip."},
                           {"label_smoothing",
                            Option::Number,
                            0.0,
                            "How much of each label is spread over all classes.",
                            {.least = 0, .most = 1}},
                           class_weights_option()});
  return comparing(own);
}

std::vector<Option> on_cosines() {
  return comparing({{"temperature",
                     Option::Number,
                     0.05,
                     "The cosines are divided by it.",
                     {.above = 0, .is_positional = true}},
                    {"pooling",
                     Option::Text,
                     "mean",
                     "For an output with positions: their mean under any input attention_mask, the "
                     "first, or the last.",
                     {.choices = kPoolings}}});
}

const std::vector<LossKind>& all_losses() {
  static const std::vector<LossKind> kinds{
      {{"auto", "AutomaticLoss",
        "Is chosen from the model's last activation and the labels. A language model whose labels "
        "are absent, or are its input ids, predicts the next token.",
        comparing()},
       LossKind::Classes,
       nullptr},
      {{"cross_entropy", "CrossEntropy",
        "Takes class indices or class probabilities. It trains on what feeds a final Softmax or "
        "LogSoftmax.",
        on_classes({{"axis",
                     Option::Integer,
                     {},
                     "The axis of the classes. By default, the one that fits the labels.",
                     {.least = -kMaxRank, .most = kMaxRank}},
                    {"shift",
                     Option::Integer,
                     0,
                     "Each position predicts the label this many places later.",
                     {.least = 0}},
                    {"finds_shift",
                     Option::Flag,
                     false,
                     "Predict the next token wherever the automatic loss would.",
                     {.key = "-"}}})},
       LossKind::Classes,
       cross_entropy_score},
      {{"binary_cross_entropy", "BinaryCrossEntropy",
        "Takes logits, or trains on what feeds a final Sigmoid.",
        comparing({class_weights_option()})},
       LossKind::Classes,
       binary_cross_entropy},
      {{"segmentation", "Segmentation",
        "Cross-entropy at each pixel, once the logits are resized to the labels. One logit stands "
        "for two classes.",
        on_classes({{"dice",
                     Option::Number,
                     1.0,
                     "The weight of the Dice loss that is added, in which each class counts alike.",
                     {.least = 0}}})},
       LossKind::Classes,
       segmentation_score,
       segmentation_reads},
      {{"detection", "Detection",
        "Assigns the labels' boxes to a detector's anchors or queries, and adds up their class and "
        "box losses.",
        comparing()},
       LossKind::Classes,
       detection_score,
       detection_reads},
      {{"mse", "MSE", "The mean squared error.", comparing()}, LossKind::Quantities, mse},
      {{"l1", "L1", "The mean absolute error.", comparing()}, LossKind::Quantities, l1},
      {{"huber", "Huber", "The error's square up to delta, and linear beyond.",
        comparing({{"delta", Option::Number, 1.0, "Where it turns linear.", {.above = 0}}})},
       LossKind::Quantities,
       huber},
      {{"contrastive", "Contrastive",
        "For embeddings: the supervised contrastive loss on cosines, which draws samples with "
        "equal labels together and pushes the rest of the batch away.",
        on_cosines()},
       LossKind::Groups,
       contrastive_score},
      {{"ranking", "Ranking",
        "For embeddings of texts in pairs or triplets: in-batch negatives, or CoSENT if the pairs "
        "have scores.",
        on_cosines()},
       LossKind::Groups,
       ranking_score},
      {{"output",
        "Output",
        "A tensor that the graph computes, or the mean of its elements.",
        {{"name",
          Option::Text,
          "",
          "The tensor's name.",
          {.key = "-", .is_positional = true, .is_required = true}}}},
       LossKind::None,
       [](const LossInputs& given) { return mean_over_samples(given.output, given.samples); }},
  };
  return kinds;
}

}  // namespace

Score mean_over_samples(Value losses, int64_t samples) {
  return {mean_of(widen(losses)).loss, count_of(losses.graph(), samples), {}, {}};
}

Value mean_of_each(Value losses, int64_t samples) {
  if (losses.rank() == 0 || losses.size(0) != samples || losses.size() == 0) return {};
  return flat(mean(reshape(cast(losses, DType::Float32), {samples, losses.size() / samples}), {1}));
}

Value sigmoid_operand(Value y) {
  return before_final(y, [](const Node& node) { return node.is(ScalarOp::Sigmoid); });
}

std::vector<const Kind*> loss_kinds() {
  std::vector<const Kind*> kinds;
  for (const LossKind& kind : all_losses()) kinds.push_back(&kind);
  return kinds;
}

const LossKind& loss_kind(std::string_view name) {
  const auto found = std::ranges::find(all_losses(), name, &LossKind::name);
  if (found != all_losses().end()) return *found;
  std::vector<std::string> names;
  for (const LossKind& kind : all_losses()) {
    if (kind.labels != LossKind::None) names.push_back(kind.name);
  }
  fail("there is no loss \"{}\": the choices are {}", name, choices_for(name, names));
}

Loss::Loss() : name("auto") {}
Loss::Loss(std::string kind, OptionValues given)
    : name(std::move(kind)), options(std::move(given)) {}
Loss::Loss(NoLoss /*none*/) : name("none") {}
Loss::Loss(const LossGraph& given) : name("graph"), graph(given.model) {}
Loss::Loss(LossSum sum) : name("sum"), terms(std::move(sum)) {}

Loss completed(Loss loss) {
  for (WeightedLoss& term : loss.terms) term.loss = completed(term.loss);
  if (loss.name != "none" && loss.name != "sum" && !loss.graph)
    loss.options = loss_kind(loss.name).completed(loss.options);
  return loss;
}

Loss with_options_of(const Loss& source, Loss loss) {
  for (const Option& option : loss_kind(loss.name).options) {
    if (source.options.has(option.name) && source.options.at(option.name) != option.initial &&
        option.name != "finds_shift")
      loss.options[option.name] = source.options.at(option.name);
  }
  return completed(loss);
}

Loss loss_named(std::string_view name) {
  return {std::string(name), loss_kind(name).completed({})};
}

}  // namespace onnxgrad
