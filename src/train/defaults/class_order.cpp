// Greedily matches each class to an output, from the largest cell of the confusion matrix down, and
// compares that matching with the sorted order.
#include "train/defaults/class_order.hpp"

#include "data/classes.hpp"
#include "train/defaults/learned.hpp"

namespace onnxgrad {

bool is_order_guessed(Trainer::State& state, const data::Loader& loader,
                      const data::Wanted& wanted) {
  const std::vector<std::string>& classes = loader.samples().preprocessing.classes;
  return loader.samples().has_named_labels && wanted.takes_classes &&
         wanted.preprocessing.classes.empty() && state.model.use([&] {
           return !state.model.new_head && state.steps == 0 && age_of(state.model) != Age::Fresh;
         }) &&
         std::ssize(classes) == std::max<int64_t>(wanted.outputs.value_or(std::ssize(classes)), 2);
}

void check_class_order(const data::Loader& loader, const Confusion& confusion) {
  std::vector<Confusion::value_type const*> cells;
  for (const auto& cell : confusion) cells.push_back(&cell);
  std::ranges::stable_sort(cells, std::greater<>(), [](const auto* cell) { return cell->second; });
  std::map<int64_t, int64_t> output_of;
  std::set<int64_t> taken;
  for (const auto* cell : cells) {
    const auto [actual, predicted] = cell->first;
    if (!output_of.contains(actual) && taken.insert(predicted).second)
      output_of[actual] = predicted;
  }
  // Count only the classes that are matched to another output than their own. The order is refused
  // if the matching gets at least 60% of their samples right, and the sorted order at most 20%.
  int64_t samples = 0, as_matched = 0, as_sorted = 0;
  std::set<int64_t> moved;
  for (const auto& [pair, count] : confusion) {
    const auto [actual, predicted] = pair;
    if (!output_of.contains(actual) || output_of.at(actual) == actual) continue;
    moved.insert(actual);
    samples += count;
    as_matched += predicted == output_of.at(actual) ? count : 0;
    as_sorted += predicted == actual ? count : 0;
  }
  if (moved.size() < 2 || samples < 8 || 5 * as_matched < 3 * samples || 5 * as_sorted > samples)
    return;
  fail(
      "{}: the model does not name its classes, and its answers contradict the sorted order, {}. "
      "Give "
      "the order of its outputs with --class-names, or a new head with --classes",
      loader.name(), quoted_list(loader.samples().preprocessing.classes));
}

}  // namespace onnxgrad
