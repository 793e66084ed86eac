// LossTerm, and the rules that choose the automatic loss from the last activation and the labels.
#include "train/losses/loss_term.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/editing.hpp"
#include "train/feed.hpp"
#include "train/losses/cross_entropy.hpp"
#include "train/losses/labels.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

/// Chooses the automatic loss. `all` holds the values of the labels that are at hand.
Loss choose_loss(Value output, Value labels, const Tensor& all, const LabelEvidence& evidence) {
  if (sigmoid_operand(output)) return loss_named("binary_cross_entropy");
  if (final_softmax(output)) return loss_named("cross_entropy");
  if (evidence.goes_by_type && is_float(labels.dtype())) return loss_named("mse");
  const LabelSurvey survey(all);
  if (output.size() != labels.size())
    return survey.are_whole ? loss_named("cross_entropy") : loss_named("mse");
  if (!evidence.class_values.empty() && output.rank() > 0 && output.size() == output.size(0))
    return loss_named("binary_cross_entropy");
  // Float labels for a single output are a regression target, whatever their values.
  const bool is_single = output.rank() < 2 || contains(std::span(output.shape()).subspan(1), 1);
  if (!survey.are_binary || (is_float(labels.dtype()) && (is_single || !survey.vary)))
    return loss_named("mse");
  if (survey.one_hot_axis && output.shape() == labels.shape())
    return completed(Loss("cross_entropy", {{"axis", *survey.one_hot_axis}}));
  return loss_named("binary_cross_entropy");
}

/// The position of each label among `values`.
Value class_positions(Value labels, const std::vector<int64_t>& values, int64_t ignore_index) {
  constexpr double kKnown = 0x1p60;  // No label is this, so the check below names any other.
  const Value given = cast(labels, DType::Float64);
  const Value classes =
      labels.graph().constant(Tensor::from({std::ssize(values)}, values).astype(DType::Float64));
  const Value matches = select(equal(unsqueeze(given, -1), classes), iota_along(classes, 0), -1);
  const Value found = squeeze(reduce(Combiner::Max, matches, {labels.rank()}), -1);
  const Value is_ignored = logical_and(found < 0, equal(given, ignore_index));
  check_within(
      select(logical_or(found >= 0, is_ignored), kKnown, given), kKnown, kKnown,
      fmt::format("the label {{}} is not one of the model's classes, {}",
                  fmt::join(std::span(values).first(std::min<size_t>(values.size(), 20)), ", ")));
  return select(is_ignored, ignore_index, found);
}

/// If `output` is a softmax or sigmoid that is then quantized, names the tensor before quantizing.
std::string before_quantizing(const onnx::GraphProto& graph, const std::string& output) {
  const auto requantizes = [](const onnx::NodeProto& node) {
    return node.op_type == "QuantizeLinear" || node.op_type == "DequantizeLinear";
  };
  if (std::ranges::none_of(graph.nodes, requantizes)) return output;
  const onnx::Wiring wiring(graph);
  const onnx::NodeProto* node = wiring.maker(output);
  while (node != nullptr && !node->inputs.empty() &&
         (requantizes(*node) || node->is("Identity") || node->is("Cast")))
    node = wiring.maker(node->inputs[0]);
  const bool activates =
      node != nullptr && (node->is("Softmax") || node->is("LogSoftmax") || node->is("Sigmoid"));
  return activates ? node->outputs[0] : output;
}

bool makes(const onnx::GraphProto& graph, const std::string& name) {
  return std::ranges::any_of(
      graph.nodes, [&](const onnx::NodeProto& node) { return contains(node.outputs, name); });
}

}  // namespace

LossTerm::LossTerm(Loss loss, const onnx::GraphProto& graph) : loss_(std::move(loss)) {
  is_linear_classifier_ =
      std::ranges::count(graph.nodes, "LinearClassifier", &onnx::NodeProto::op_type) != 0;
  if (loss_.graph) {
    std::vector<std::string> outputs;
    for (const ValueInfo& info : graph.outputs) outputs.push_back(info.name);
    for (const ValueInfo& input : loss_.graph->inputs())
      (makes(graph, input.name) ? reads_ : keys_).push_back(input.name);
    if (reads_.empty() || loss_.graph->outputs().empty()) {
      fail(
          "the loss graph needs an output, and an input that the model makes: its inputs are {}, "
          "and the model's outputs {}",
          quoted_list(keys_), quoted_list(outputs));
    }
    return;
  }
  output_.name = loss_.options.text(labels() == LossKind::None ? "name" : "output");
  if (labels() != LossKind::None) keys_ = {loss_.options.text("labels")};
  find_output(graph);
  reads_ = {takes_classes() ? before_quantizing(graph, output_.name) : output_.name};
  if (const auto reads = loss_kind(loss_.name).reads) reads_ = reads(graph, reads_[0]);
  finds_shift_ =
      loss_.name == "auto" || (loss_.name == "cross_entropy" && loss_.options.flag("finds_shift") &&
                               loss_.options.integer("shift") == 0);
  if (labels() == LossKind::Groups &&
      std::ranges::count(graph.inputs, "attention_mask", &ValueInfo::name) != 0)
    reads_.emplace_back("attention_mask");
}

LossKind::Labels LossTerm::labels() const {
  return loss_.graph ? LossKind::None : loss_kind(loss_.name).labels;
}

bool LossTerm::takes_classes() const { return labels() == LossKind::Classes; }

int64_t LossTerm::ignore_index() const {
  return loss_.options.has("ignore_index") ? loss_.options.integer("ignore_index") : kIgnoredLabel;
}

void LossTerm::find_output(const onnx::GraphProto& graph) {
  const auto declared = std::ranges::find_if(graph.outputs, [&](const ValueInfo& info) {
    if (!output_.name.empty()) return info.name == output_.name;
    return is_float(info.dtype) || (info.dtype == DType::Undefined && graph.outputs.size() == 1);
  });
  if (declared != graph.outputs.end()) {
    output_ = *declared;
  } else if (output_.name.empty()) {
    fail("it has no float output: name the tensor that the loss should read");
  } else if (!makes(graph, output_.name)) {
    std::vector<std::string> names;
    for (const ValueInfo& info : graph.outputs) names.push_back(info.name);
    fail("the loss reads \"{}\", which nothing in the graph makes: its outputs are {}{}",
         output_.name, quoted_list(names), did_you_mean(output_.name, onnx::tensor_names(graph)));
  }
}

Value LossTerm::lower_graph(const Values& read, const Values& given, Value random_key) const {
  const Model::State& model = loss_.graph->state();
  onnx::NamedValues inputs;
  std::vector<Tensor> samples;
  auto next_read = read.begin(), next_given = given.begin();
  for (const ValueInfo& info : model.inputs) {
    Value value = contains(reads_, info.name) ? *next_read++ : *next_given++;
    if (info.dtype != DType::Undefined) {
      if (is_float(value.dtype()) && !is_float(info.dtype))
        fail("input \"{}\" must be {}, but is {}", info.name, info.dtype, value.dtype());
      value = cast(value, info.dtype);
    }
    inputs.emplace_back(info.name, value);
    check_fits(info,
               samples.emplace_back(
                   Tensor::scalar(value.dtype(), 0).view(value.shape(), Strides(value.rank(), 0))));
  }
  const std::string& name = model.proto.graph.outputs[0].name;
  onnx::Lowering lowering(model.proto, model.weights, random_key.graph(),
                          {onnx::Mode::AsWritten, random_key, nullptr});
  lowering.lower(inputs, samples, {name});
  const Value result = lowering.value(name);
  if (!is_float(result.dtype())) fail("its first output, \"{}\", is {}", name, result.dtype());
  return result;
}

Score LossTerm::build(const Values& read, const Values& given, int64_t samples, Value random_key,
                      const LabelEvidence& evidence) {
  if (loss_.graph) {
    random_key.graph().set_origin("the loss graph");
    return within("the loss graph",
                  [&] { return mean_over_samples(lower_graph(read, given, random_key), samples); });
  }
  Value output = read[0];
  Value labels = given.empty() ? Value() : given[0];
  if (!is_float(output.dtype()))
    fail("the loss reads \"{}\", which is {}", output_.name, output.dtype());
  if (takes_classes()) output = with_final_activation(output);
  if (labels && labels.size() != output.size() &&
      (loss_.name == "auto" || loss_.name == "cross_entropy")) {
    output = as_softmax(output, is_linear_classifier_);
  }
  // Work on a copy, so that an automatic choice is kept only if this batch fits it.
  Loss loss = loss_.name == "auto"
                  ? choose_loss(output, labels, evidence.labels(keys_[0]), evidence)
                  : loss_;
  // Class weights ask for cross-entropy, which for one logit is the binary one.
  if (loss.name == "cross_entropy" && !loss.options.numbers("weight").empty() &&
      output.size() == samples && labels.size() == samples)
    loss = with_options_of(loss, loss_named("binary_cross_entropy"));
  const std::string place = fmt::format("the {} loss on \"{}\"", name_of(loss), output_.name);
  output.graph().set_origin(place);
  const bool are_classes = loss.name == "cross_entropy"
                               ? labels.size() != output.size()
                               : loss.name == "binary_cross_entropy" && labels.size() == samples;
  if (are_classes && !evidence.class_values.empty())
    labels = class_positions(labels, evidence.class_values, ignore_index());
  Score score = within(place, [&] {
    return loss_kind(loss.name).score(
        {loss.options, output_, output, labels, {read.begin() + 1, read.end()}, samples});
  });
  loss_ = std::move(loss);
  task_ = score.task;
  return score;
}

}  // namespace onnxgrad
