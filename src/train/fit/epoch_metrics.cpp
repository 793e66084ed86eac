// The totals of a pass over data, their all-reduce, and Trainer::evaluate.
#include "train/fit/epoch_metrics.hpp"

#include <cmath>

#include "core/platform/process.hpp"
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

void pool_totals(Strategy& strategy, Totals& totals, Findings* findings) {
  std::vector<double>& numbers = totals.terms;
  numbers.insert(numbers.end(),
                 {totals.correct, totals.counted, static_cast<double>(totals.batches)});
  strategy.sum("evaluating", numbers);
  totals.correct = numbers.end()[-3];
  totals.counted = numbers.end()[-2];
  totals.batches = static_cast<int64_t>(numbers.back());
  numbers.resize(numbers.size() - 3);
  if (findings == nullptr || strategy.size() == 1) return;
  for (const std::string& theirs :
       strategy.gather("the findings", std::exchange(*findings, {}).to_bytes()))
    findings->add_bytes(theirs);
}

void observe(const State& state, const data::Samples& samples, std::span<const int64_t> rows,
             const std::vector<Tensor>& results, Findings& findings) {
  if (results.size() <= result::kOfSamples) return;
  const Tensor& losses = results[result::kOfSamples];
  for (size_t i = 0; losses.rank() == 1 && losses.size() == std::ssize(rows) && i < rows.size();
       ++i)
    findings.note_loss(losses.data<float>()[i], rows[i]);
  if (const Task* task = task_in_use(state, samples); task != nullptr && task->observe != nullptr)
    task->observe({results[result::kPredicted], results[result::kActual],
                   std::span(results).subspan(result::kObserved), samples, rows},
                  findings);
}

void follow_task(State& state, const data::Loader& loader) {
  const Task* task = task_named(loader.samples().task);
  const Loss& given = state.options.loss;
  if (loader.samples().kind == data::Samples::OfText && given.options.has("shift") &&
      given.options.integer("shift") != 0)
    fail("the labels of a text are its next tokens already, so the loss needs no shift");
  std::optional<Loss> loss;
  // An automatic loss with an option of cross-entropy comes as one that finds its shift.
  if (task != nullptr && (given.name == "auto" ||
                          (given.name == "cross_entropy" && given.options.flag("finds_shift"))))
    loss = with_options_of(given, task->loss(state.model));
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
  if (state.strategy->is_leader()) print_to_stderr((printable(line) + "\n"));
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
  for (const std::string& note : loader.samples().notes)
    tell(state, fmt::format("{}: {}", loader.name(), note));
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

void add_results(const std::vector<Tensor>& results, Totals& totals) {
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

const Task* task_in_use(const State& state, const data::Samples& samples) {
  const LossTerm* judged = state.objective.judged();
  const Task* own = task_named(samples.task);
  if (own != nullptr && !own->has_head) return state.task_loss || judged != nullptr ? own : nullptr;
  return judged == nullptr                  ? nullptr
         : state.inputs.predicts_next_token ? &kLanguageModel
                                            : task_named(judged->task());
}

Totals evaluated(State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Findings* findings) {
  Totals totals = no_totals(state);
  const auto rows =
      findings != nullptr ? loader.rows_of_batches() : std::vector<std::vector<int64_t>>();
  for (const NextBatch next = loader.start({}); const std::optional<Tensors> batch = next();) {
    if (between_steps) between_steps();
    on_next_batch(state, loader, totals, [&] {
      const std::vector<Tensor>& results = state.run(Purpose::Evaluate, *batch, {});
      add_results(results, totals);
      if (findings != nullptr)
        observe(state, loader.samples(),
                rows.empty() ? std::span<const int64_t>() : rows[totals.batches], results,
                *findings);
    });
    ++totals.batches;
  }
  pool_totals(*state.strategy, totals, findings);
  require_batches(loader, totals);
  return totals;
}

Metrics measured(State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Findings& findings) {
  const Totals totals = evaluated(state, loader, between_steps, &findings);
  require_labels(state, loader, totals);
  Metrics metrics = metrics_of(state, totals);
  if (const Task* task = task_in_use(state, loader.samples()))
    task->measure(state.model, loader, findings, metrics);
  return metrics;
}

Metrics Trainer::evaluate(const Data& data, std::optional<int64_t> batch_size,
                          const std::function<void()>& between_steps) {
  State& state = *state_;
  Metrics metrics;
  state.strategy->together("evaluating", [&] {
    const data::Wanted wanted = state.model.use([&] { return state.wanted_data(false); });
    data::Loader loader = open_loader(state, data, wanted, "the data");
    const UsingLabels labels(state, loader);
    loader.set_batch_size(batch_size ? *batch_size : choose_batch_size(state, loader, false));
    state.strategy->check_same([&]() -> Config {
      return {{"batch_size", std::to_string(loader.batch_size())}};
    });
    const bool is_guessed = is_order_guessed(state, loader, wanted);
    Findings findings;
    metrics = measured(state, loader, between_steps, findings);
    if (is_guessed) check_class_order(loader, findings.confusion);
  });
  return metrics;
}

}  // namespace onnxgrad
