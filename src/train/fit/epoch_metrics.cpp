// The totals of a pass over data, their all-reduce, and Trainer::evaluate.
#include "train/fit/epoch_metrics.hpp"

#include <cmath>
#include <sstream>

#include "core/text.hpp"
#include "tasks/task.hpp"
#include "train/defaults/batch_size.hpp"
#include "train/defaults/class_order.hpp"
#include "train/distributed/config_check.hpp"
#include "train/preprocessing.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {

using State = Trainer::State;

namespace {

void pool_totals(Strategy& strategy, Totals& totals, Confusion* confusion) {
  std::vector<double>& numbers = totals.terms;
  numbers.insert(numbers.end(),
                 {totals.correct, totals.counted, static_cast<double>(totals.batches)});
  strategy.sum("evaluating", numbers);
  totals.correct = numbers.end()[-3];
  totals.counted = numbers.end()[-2];
  totals.batches = static_cast<int64_t>(numbers.back());
  numbers.resize(numbers.size() - 3);
  if (confusion == nullptr) return;
  std::string own;
  for (const auto& [pair, count] : std::exchange(*confusion, {}))
    own += fmt::format("{} {} {} ", pair.first, pair.second, count);
  for (const std::string& text : strategy.gather("the confusion matrix", own)) {
    std::istringstream theirs(text);
    for (int64_t actual = 0, predicted = 0, count = 0; theirs >> actual >> predicted >> count;)
      (*confusion)[{actual, predicted}] += count;
  }
}

void follow_task(State& state, const data::Loader& loader) {
  const Task* task = task_of(loader.samples());
  const OptionValues& given = state.options.loss.options;
  if (task != nullptr && given.has("shift") && given.integer("shift") != 0)
    fail("the labels of a text are its next tokens already, so the loss needs no shift");
  std::optional<Loss> loss;
  if (task != nullptr && state.options.loss.name == "auto") {
    loss = task->loss(TextModel(state.model));
    for (const char* key : {"output", "labels"}) {
      if (!given.text(key).empty()) loss->options[key] = given.at(key);
    }
    loss = completed(*loss);
  }
  state.model.use([&] {
    if (loss.value_or(Loss()).name == state.task_loss.value_or(Loss()).name) return;
    state.task_loss = loss;
    state.check_current();
    follow_model(state);
    ++state.model.edits;
  });
}

}  // namespace

void tell(const State& state, const std::string& line) {
  if (state.strategy->is_leader()) std::fputs((printable(line) + "\n").c_str(), stderr);
}

UsingLabels::UsingLabels(State& state, const data::Loader& loader) : state_(state) {
  follow_task(state, loader);
  Tensors labels;
  for (const std::string& key : state.objective.keys()) {
    if (const Tensor all = loader.array(key); all.defined()) labels[key] = all;
  }
  state.model.use([&] {
    state.inputs.all_labels = std::move(labels);
    set_classes(state, loader.samples().preprocessing.classes);
  });
}

UsingLabels::~UsingLabels() {  // NOLINT(bugprone-exception-escape): only if memory has run out.
  const std::lock_guard lock(state_.model.mutex);
  state_.inputs.all_labels.clear();
  set_classes(state_, preprocessing_of(state_.model.proto).classes);
}

data::Loader open_loader(const State& state, const Data& data, const data::Wanted& wanted,
                         const char* purpose) {
  data::Loader loader(data, wanted, purpose);
  for (const std::string& cause : loader.samples().skipped) tell(state, "skipping " + cause);
  if (state.strategy->size() == 1) return loader;
  const std::string contents = loader.batch_count() ? fmt::format("{} samples ({})", loader.size(),
                                                                  digest_of(loader.sample(64)))
                                                    : "batches of its own";
  state.strategy->check_same([&]() -> Config {
    return {{fmt::format("{}, which each must have all of", purpose), contents}};
  });
  loader.take_part(state.strategy->rank(), state.strategy->size());
  return loader;
}

Totals no_totals(const State& state) {
  return {.terms = std::vector<double>(2 * state.objective.factors().size())};
}

Metrics metrics_of(const State& state, const Totals& totals) {
  double loss = 0;
  for (size_t i = 0; i < totals.terms.size(); i += 2) {
    const double weight = totals.terms[i + 1];
    loss += state.objective.factors()[i / 2] * (weight > 0           ? totals.terms[i] / weight
                                                : totals.had_no_loss ? NAN
                                                                     : 0);
  }
  Metrics metrics{{"loss", loss}};
  if (totals.counted > 0) metrics["accuracy"] = totals.correct / totals.counted;
  return metrics;
}

void add_results(const std::vector<Tensor>& results, Totals& totals, Confusion* confusion) {
  if (results.empty()) return;
  const double* terms = results[result::kTerms].data<double>();
  for (size_t i = 0; i < totals.terms.size(); i += 2) {
    totals.terms[i] += sum_of_term(terms + i);
    totals.terms[i + 1] += terms[i + 1];
  }
  if (results.size() <= result::kActual) return;
  const int64_t* predicted = results[result::kPredicted].data<int64_t>();
  for (const int64_t actual :
       std::span(results[result::kActual].data<int64_t>(), results[result::kActual].size())) {
    totals.correct += actual == *predicted ? 1 : 0;
    totals.counted += actual >= 0 ? 1 : 0;
    if (confusion != nullptr && actual >= 0) ++(*confusion)[{actual, *predicted}];
    ++predicted;
  }
}

void on_next_batch(State& state, const data::Loader& loader, const Totals& totals,
                   const std::function<void()>& work) {
  within(fmt::format("{}, batch {}", loader.name(), totals.batches + 1),
         [&] { state.model.use(work); });
}

void require_batches(const data::Loader& loader, const Totals& totals) {
  if (totals.batches == 0)
    fail("{} gave no batches. An iterator can be read only once: for more passes, give a list",
         loader.name());
}

void require_labels(const State& state, const data::Loader& loader, const Totals& totals) {
  if (state.objective.keys().empty() || totals.had_no_loss ||
      std::ranges::any_of(totals.terms, [](double sum) { return sum != 0; }))
    return;
  fail(
      "{}: no label counts: each is ignored, has no weight, or under the contrastive loss has no "
      "partner in its batch",
      loader.name());
}

Totals evaluated(State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Confusion* confusion) {
  Totals totals = no_totals(state);
  for (const NextBatch next = loader.start({}); const std::optional<Tensors> batch = next();) {
    if (between_steps) between_steps();
    on_next_batch(state, loader, totals, [&] {
      add_results(state.run(Purpose::Evaluate, *batch, {}), totals, confusion);
    });
    ++totals.batches;
  }
  pool_totals(*state.strategy, totals, confusion);
  require_batches(loader, totals);
  return totals;
}

Metrics measured(State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Confusion* confusion) {
  const Task* task =
      state.task_loss || state.objective.judged() != nullptr ? task_of(loader.samples()) : nullptr;
  Confusion own;
  if (confusion == nullptr && task != nullptr && task->head != Task::None) confusion = &own;
  const Totals totals = evaluated(state, loader, between_steps, confusion);
  require_labels(state, loader, totals);
  Metrics metrics = metrics_of(state, totals);
  if (task != nullptr)
    task->measure(TextModel(state.model), loader, confusion != nullptr ? *confusion : own, metrics);
  return metrics;
}

Metrics Trainer::evaluate(const Data& data, std::optional<int64_t> batch_size,
                          const std::function<void()>& between_steps) {
  State& state = *state_;
  Metrics metrics;
  state.strategy->together("evaluating", [&] {
    const data::Wanted wanted = state.model.use([&] { return state.wanted_data(data, false); });
    data::Loader loader = open_loader(state, data, wanted, "the data");
    const UsingLabels labels(state, loader);
    loader.set_batch_size(batch_size ? *batch_size : choose_batch_size(state, loader, false));
    state.strategy->check_same([&]() -> Config {
      return {{"batch_size", std::to_string(loader.batch_size())}};
    });
    const bool is_guessed = is_order_guessed(state, loader, wanted);
    Confusion confusion;
    metrics = measured(state, loader, between_steps, is_guessed ? &confusion : nullptr);
    if (is_guessed) check_class_order(loader, confusion);
  });
  return metrics;
}

}  // namespace onnxgrad
