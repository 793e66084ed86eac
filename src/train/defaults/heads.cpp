// Data with named classes can give any model a new head. Numeric labels do so only for a backbone.
#include "train/defaults/heads.hpp"

#include <cmath>
#include <set>

#include "core/text.hpp"
#include "data/loader.hpp"
#include "tasks/task.hpp"
#include "train/defaults/learned.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

/// Guesses the head's outputs from the labels: the number of classes, or 1 for a regression target.
std::optional<int64_t> outputs_for(const Tensor& labels) {
  const std::vector<double> values = labels.to_vector<double>();
  if (std::ranges::any_of(values, [](double x) { return x != std::floor(x); })) return 1;
  std::set<double> found(values.begin(), values.end());
  found.erase(-100);
  if (found.size() < 2) return std::nullopt;
  const double lowest = *found.begin(), highest = *found.rbegin();
  const auto count = static_cast<double>(found.size());
  if (found == std::set<double>{-1, 1} || (lowest == 1 && highest == count)) return found.size();
  // Labels are class indices if they start at 0 or 1 and fill about half of their range or more, or
  // if a few small values each occur often.
  const bool are_few = count <= 10 && highest < 100 && values.size() >= 5 * found.size();
  return lowest >= 0 && (are_few || (lowest <= 1 && highest < 2 * count))
             ? std::llround(highest) + 1
             : 1;
}

/// The head that a backbone needs for these labels, if any. `input` is the model's first input,
/// whose axis 1 may hold the positions of a tagging task.
std::optional<onnx::NewHead> head_for(const onnx::Features& features, const Tensor& labels,
                                      const Tensor& input, uint64_t seed) {
  if (!labels.defined() || labels.rank() == 0 || labels.size() == 0) return std::nullopt;
  const int64_t columns = labels.size() / labels.shape()[0];
  const bool tags = features.has_positions && labels.rank() == 2 && is_integer(labels.dtype()) &&
                    input.rank() > 1 && contains(std::span(input.shape()).subspan(1), columns);
  const std::optional<int64_t> outputs = columns == 1 || tags ? outputs_for(labels) : columns;
  const bool is_needed = outputs && (columns == 1 ? features.need_head(*outputs)
                                                  : labels.rank() == 2 && *outputs > 1 &&
                                                        features.differ_from(*outputs));
  if (!is_needed) return std::nullopt;
  return onnx::NewHead{*outputs, seed, true, tags && columns > 1};
}

/// For each of `classes`, its position among `known`, or -1.
std::vector<int64_t> kept_outputs(const std::vector<std::string>& classes,
                                  const std::vector<std::string>& known) {
  std::vector<int64_t> kept;
  for (const std::string& name : classes) {
    const auto found = std::ranges::find(known, folded(name), folded);
    kept.push_back(found != known.end() ? found - known.begin() : -1);
  }
  return kept;
}

/// For masks and boxes, whose readers have already decided whether the model's classes stay.
std::optional<HeadPlan> plan_head_for_parts(const Model::State& model, const Task& task,
                                            const std::vector<std::string>& classes,
                                            uint64_t seed) {
  const data::Preprocessing known = preprocessing_of(model.proto);
  const int64_t outputs = task.count_classes(model).value_or(0), count = std::ssize(classes);
  const bool is_binary = &task == &kSegmentation && outputs == 1 && count == 2;
  // An untrained detector's scores must start low, as those of a new head do.
  const bool is_untrained =
      &task == &kDetection && known.task.empty() && age_of(model) == Age::Fresh;
  if (!is_untrained &&
      (is_binary || (outputs == count && (known.classes.empty() || known.classes == classes))))
    return std::nullopt;
  return HeadPlan{{count, seed, false, false,
                   is_untrained ? std::vector<int64_t>() : kept_outputs(classes, known.classes)},
                  classes};
}

}  // namespace

std::string HeadPlan::note() const {
  const bool is_one = head.classes == 1;
  return "the model has a new last layer, for the data's " +
         (is_one
              ? (classes.empty() ? "quantity" : "one class")
              : fmt::format("{} {}", head.classes, is_for_quantities ? "quantities" : "classes"));
}

bool may_get_head(const Loss& loss) {
  return contains(std::array{"auto", "cross_entropy", "segmentation", "detection"}, loss.name) &&
         loss.options.text("output").empty();
}

std::optional<HeadPlan> plan_head(Model::State& model, const Data& data, const std::string& key,
                                  uint64_t seed) {
  if (std::holds_alternative<Batches>(data)) return std::nullopt;
  data::Wanted wanted;
  std::optional<onnx::Features> features;
  const bool has_tokenizer = takes_tokens(model) && model.folder && model.folder->has_tokenizer();
  const std::optional<int64_t> outputs = model.use([&] {
    wanted = wanted_by(model);
    wanted.labels = {key};
    wanted.is_training = true;
    if (wanted.preprocessing.classes.empty() || has_tokenizer)
      features = onnx::features_of(model.proto, model.weights, evaluator_on(model.device.host()));
    return outputs_per_sample(model, "");
  });
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  const std::optional<Dataset> file = data::dataset_of(data);
  HeadPlan plan{{0, seed}, {}};
  if (file && !holds_arrays(file->path)) {
    const data::Samples samples = data::open_samples(*file, wanted);
    plan.classes = samples.preprocessing.classes;
    const Task* task = task_named(samples.task);
    if (task != nullptr && task->count_classes != nullptr)
      return model.use([&] { return plan_head_for_parts(model, *task, plan.classes, seed); });
    if (samples.quantities > 0 && (features || outputs != samples.quantities))
      return HeadPlan{{samples.quantities, seed, features.has_value()}, {}, true};
    if (task != nullptr &&
        (!task->has_head || task == &kRegression || (plan.classes.empty() && wanted.task.empty())))
      return std::nullopt;
  }
  if (!plan.classes.empty()) {
    plan.head.classes = std::ssize(plan.classes);
    if (plan.head.classes < 2 || (plan.classes == known && !features)) return std::nullopt;
    plan.head.kept = kept_outputs(plan.classes, known);
    const bool keeps_some = std::ranges::max(plan.head.kept) >= 0;
    plan.head.is_pooled = features && (has_tokenizer || features->need_head(plan.head.classes));
    const bool fits =
        plan.head.classes == std::max<int64_t>(outputs.value_or(plan.head.classes), 2);
    return fits && !plan.head.is_pooled && (!keeps_some || outputs == 1) ? std::nullopt
                                                                         : std::optional(plan);
  }
  if (!features) return std::nullopt;
  try {
    model.use([&] {
      for (const ValueInfo* input : model.inputs_for({features->output}))
        wanted.inputs.push_back(*input);
    });
    if (wanted.inputs.empty()) return std::nullopt;
    const data::Loader loader(data, wanted, "");
    const std::optional<onnx::NewHead> head =
        head_for(*features, loader.array(key), loader.some(1).array(wanted.inputs[0].name), seed);
    return head ? std::optional(HeadPlan{*head, {}}) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // Opening the data for training will say what is wrong.
  }
}

int64_t Model::fit_head(const Dataset& data, uint64_t seed) {
  const std::optional<HeadPlan> plan = plan_head(*state_, data, "labels", seed);
  state_->use([&] {
    state_->fitted_to = {data.table ? "" : data.path, plan ? plan->note() : ""};
    if (!plan) return;
    state_->replace_head(plan->head);
    remember(state_->proto, {.classes = plan->classes});
  });
  return plan ? plan->head.classes : 0;
}

}  // namespace onnxgrad
