// Named classes decide on any model's head. Labels that are numbers do so only for a backbone.
#include "train/defaults/heads.hpp"

#include <cmath>
#include <set>

#include "data/loader.hpp"
#include "train/conventions.hpp"

namespace onnxgrad {
namespace {

/// For labels with one number for each sample: the number of classes, or 1 for a quantity.
std::optional<int64_t> outputs_for(const Tensor& labels) {
  if (!labels.defined() || labels.rank() == 0 || labels.size() != labels.shape()[0])
    return std::nullopt;
  const std::vector<double> values = labels.to_vector<double>();
  if (std::ranges::any_of(values, [](double x) { return x != std::floor(x); })) return 1;
  std::set<double> found(values.begin(), values.end());
  found.erase(-100);
  if (found.size() < 2) return std::nullopt;
  const double lowest = *found.begin(), highest = *found.rbegin();
  const auto count = static_cast<double>(found.size());
  if (found == std::set<double>{-1, 1} || (lowest == 1 && highest == count)) return found.size();
  return lowest >= 0 && highest < 2 * count ? std::llround(highest) + 1 : 1;
}

}  // namespace

std::optional<HeadPlan> plan_head(Model::State& model, const Data& data, const std::string& key,
                                  uint64_t seed) {
  if (std::holds_alternative<Batches>(data)) return std::nullopt;
  const auto is_backbone = [&](int64_t classes) {
    return model.use([&] {
      return onnx::is_backbone(model.proto, model.weights, classes,
                               evaluator_on(model.device.host()));
    });
  };
  data::Wanted wanted{.labels = {key}, .is_training = true};
  const std::optional<int64_t> outputs = model.use([&] {
    wanted.conventions = conventions_of(model.proto);
    return outputs_per_sample(model, "");
  });
  const std::vector<std::string>& known = wanted.conventions.classes;
  const std::optional<Dataset> file = data::dataset_of(data);
  if (file && !holds_arrays(file->path)) {
    HeadPlan plan{{0, seed}, data::open_samples(*file, wanted).conventions.classes};
    plan.head.classes = std::ssize(plan.classes);
    if (plan.head.classes < 2 || plan.classes == known) return std::nullopt;
    for (const std::string& name : plan.classes)
      plan.head.kept.push_back(
          contains(known, name) ? std::ranges::find(known, name) - known.begin() : -1);
    const bool keeps_some = std::ranges::max(plan.head.kept) >= 0;
    plan.head.is_pooled = !keeps_some && is_backbone(plan.head.classes);
    const bool fits =
        plan.head.classes == std::max<int64_t>(outputs.value_or(plan.head.classes), 2);
    return fits && !plan.head.is_pooled && (!keeps_some || outputs == 1) ? std::nullopt
                                                                         : std::optional(plan);
  }
  if (!is_backbone(1)) return std::nullopt;
  std::optional<int64_t> needed;
  try {
    needed = outputs_for(data::Loader(data, wanted, "").array(key));
  } catch (const Error&) {
    return std::nullopt;  // Opening all of the data will say what is wrong.
  }
  return needed && is_backbone(*needed) ? std::optional(HeadPlan{{*needed, seed, true}, {}})
                                        : std::nullopt;
}

int64_t Model::fit_head(const Dataset& data, uint64_t seed) {
  const std::optional<HeadPlan> plan = plan_head(*state_, data, "labels", seed);
  if (!plan) return 0;
  state_->use([&] {
    state_->replace_head(plan->head);
    remember(state_->proto, {.classes = plan->classes});
  });
  return plan->head.classes;
}

}  // namespace onnxgrad
