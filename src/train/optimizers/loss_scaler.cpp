// Checking the options of loss scaling, and the rule that moves the scale.
#include "train/optimizers/loss_scaler.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "options/schema.hpp"
#include "passes/loss_scaling.hpp"

namespace onnxgrad {
namespace {

using namespace ir;
using NameList = std::vector<std::string>;

constexpr double kLowestScale = 0x1p-24, kHighestScale = 0x1p40;
constexpr int64_t kMostSkipped = 100;

bool has_tensor(const onnx::GraphProto& graph, const std::string& name) {
  bool found = std::ranges::count(graph.inputs, name, &ValueInfo::name) != 0;
  for (const auto& tensor : graph.initializers) found = found || tensor->name == name;
  onnx::each_node(
      graph, [&](const onnx::NodeProto& node) { found = found || contains(node.outputs, name); });
  return found && !name.empty();
}

constexpr std::array kPrecisionNames{"fp32", "bf16", "fp16", "fp8"};

}  // namespace

std::string_view name_of(Precision precision) {
  return kPrecisionNames.at(static_cast<size_t>(precision));
}

Precision precision_named(std::string_view name) {
  const NameList names(kPrecisionNames.begin(), kPrecisionNames.end());
  if (!contains(names, name))
    fail("there is no precision \"{}\": the choices are {}", name, choices_for(name, names));
  return static_cast<Precision>(std::ranges::find(names, name) - names.begin());
}

void validate(const LossScale& scale) {
  if (const auto* fixed = std::get_if<double>(&scale);
      fixed != nullptr && !(*fixed >= kLowestScale && *fixed <= kHighestScale))
    fail("loss_scale must be from 2^-24 to 2^40, but is {}", *fixed);
  if (const auto* options = std::get_if<AutoLossScale>(&scale)) check_fields(*options);
}

LossScaler::LossScaler(const LossScale& given, bool half, const onnx::GraphProto& graph)
    : active_(half || !std::holds_alternative<std::monostate>(given)) {
  validate(given);
  if (const auto* fixed = std::get_if<double>(&given)) {
    initial_ = *fixed;
  } else if (active_) {
    const auto* options = std::get_if<AutoLossScale>(&given);
    initial_ = automatic_.emplace(options != nullptr ? *options : AutoLossScale()).initial;
  }
  for (const std::string& name : proxies().value_or(NameList())) {
    if (!has_tensor(graph, name))
      fail("the loss scale tracks \"{}\", but there is no such tensor", name);
  }
}

std::optional<NameList> LossScaler::proxies() const {
  if (!automatic_) return std::nullopt;
  const auto* listed = std::get_if<NameList>(&automatic_->track);
  return listed != nullptr ? *listed : NameList();
}

Value LossScaler::begin(Graph& graph) {
  factor_value_ = automatic_ ? graph.state(factor_) : scalar(graph, DType::Float32, 1);
  return scale_value_ = factor_value_ * initial_;
}

Values LossScaler::tracked(const Values& gradients) const {
  if (!automatic_) return {};
  const auto* word = std::get_if<std::string>(&automatic_->track);
  const Tracking tracking = word == nullptr  ? Tracking::OnlyProxies
                            : *word == "all" ? Tracking::All
                                             : Tracking::Products;
  Values found =
      tracked_gradients(scale_value_, gradients, tracking, proxies().value_or(NameList()));
  if (found.empty())
    fail("the loss scale tracks nothing: its list is empty, and no proxy gets a gradient");
  return found;
}

LossScaler::Counts LossScaler::count(const Values& tracked, const Values& results,
                                     bool counts) const {
  Graph& graph = scale_value_.graph();
  double total = 0;
  for (const Value gradient : tracked) total += static_cast<double>(gradient.size());
  const double edge = automatic_ ? largest_finite(DType::Float16) * automatic_->edge : 0;
  return {cast(count_large(graph, results, INFINITY), DType::Float64),
          cast(count_large(graph, counts ? tracked : Values(), edge), DType::Float64),
          scalar(graph, DType::Float64, total)};
}

Value LossScaler::finish(const Counts& found, bool counts) const {
  Graph& graph = scale_value_.graph();
  const Value finite = equal(found.not_finite, 0);
  if (!automatic_) return finite;
  const Value factor = factor_value_;
  Value next = factor;
  if (counts) {
    next = select(is_too_high(found.tracked - found.upper, found.upper, automatic_->threshold),
                  factor * 0.5, factor * 2);
  }
  next = select(finite, next, factor * 0.5);
  const Value scale = cast(next, DType::Float64) * initial_;
  graph.assign(factor,
               select(equal(clamp(scale, kLowestScale, kHighestScale), scale), next, factor));
  return finite;
}

void LossScaler::set_scale(double scale) const {
  if (automatic_ && scale >= kLowestScale && scale <= kHighestScale)
    *factor_.data<float>() = static_cast<float>(scale / initial_);
}

void LossScaler::record(bool applied) {
  skipped += applied ? 0 : 1;
  skipped_in_a_row = applied ? 0 : skipped_in_a_row + 1;
  if (skipped_in_a_row < kMostSkipped) return;
  fail(
      "{} steps in a row were skipped, because the loss or a gradient was not finite. The loss "
      "scale is {}",
      skipped_in_a_row, scale());
}

}  // namespace onnxgrad
