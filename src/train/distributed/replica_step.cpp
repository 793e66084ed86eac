// A step among replicas is one of accumulation: a program fills and sends the sums, and a second,
// which is the same on all, makes the update from them.
#include <algorithm>

#include "core/platform/threads.hpp"
#include "core/thread_pool.hpp"
#include "train/distributed/config_check.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// The running statistics, end to end.
std::vector<double> statistics_of(const Model::State& model) {
  std::vector<double> all;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind != onnx::Weight::Statistic) continue;
    const std::vector<double> own = weight.storage().to_vector<double>();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

void set_statistics(const Model::State& model, const double* values) {
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.kind != onnx::Weight::Statistic) continue;
    const Shape& shape = weight.storage().shape();
    weight.storage().copy_from({DType::Float64, shape, row_major(shape), values});
    values += weight.storage().size();
  }
}

}  // namespace

void Trainer::State::join_replicas() {
  if (replicas == nullptr || replication) return;
  check_same_config(*replicas, config_of(model, options, trained));
  const std::string cores = name_of_cores();
  share_cores(
      static_cast<int>(std::ranges::count(replicas->gather("sharing cores", cores), cores)));
  replication.emplace(*replicas, model.device.link(*replicas), model.proto.graph, trained, options);
  for (size_t term = 0; term < objective.factors().size(); ++term) {
    replication->add_part(std::to_string(term), sums);
    sums[fmt::format("{}/weight", term)] = Tensor::scalar(DType::Float64, 0);
  }
  for (const auto& [member, name] : kCounts) {
    if (scaler.is_active()) sums[name] = Tensor::scalar(DType::Float64, 0);
  }
  std::vector<std::span<char>> weights;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (weight.leader == nullptr) weights.push_back(bytes_of(weight.storage()));
  }
  replicas->broadcast("copying the weights", weights);
}

void Trainer::State::run_among_replicas(const Tensors& batch) {
  const int64_t samples = share_out(batch);
  purpose_ == Purpose::Step ? step_among_replicas(samples) : gradients_among_replicas(samples);
}

int64_t Trainer::State::share_out(const Tensors& batch) {
  if (!batch.empty()) feed(batch);
  const int64_t samples = batch.empty() ? 0 : feed_.samples();
  std::vector<double> all{static_cast<double>(samples),
                          static_cast<double>(output_gradients_->size())};
  sum_over(*replicas,
           fmt::format("{} {}.{} with lr {}",
                       purpose_ == Purpose::Step ? "step" : "the gradients of step", steps + 1,
                       pending + 1, lr.after(steps)),
           all);
  all_samples_ = static_cast<int64_t>(all[0]);
  if (all_samples_ == 0) fail("the batch has no samples");
  if (all[1] > 0 && purpose_ == Purpose::Step) {
    replication->add_part("given", sums);
    replicas->barrier("output gradients");
  }
  return samples;
}

void Trainer::State::weigh(const Tensor& weights) {
  sum_over(*replicas, "counting labels", weights);
  has_weighed_ = true;
  if (purpose_ == Purpose::Step && pending + 1 == options.accumulate) replication->exchange.open();
}

void Trainer::State::run_or_stand_by(int64_t samples) {
  const auto weigh_nothing = [&] {
    if (!has_weighed_) weigh(Tensor::zeros(DType::Float64, {std::ssize(objective.factors())}));
  };
  has_weighed_ = false;
  if (!has_loss_) weigh_nothing();
  if (samples > 0) run_fed();
  weigh_nothing();
}

void Trainer::State::compare_losses() {
  const Loss loss = objective.loss();
  std::string own;
  const auto* sum = std::get_if<LossSum>(&loss);
  for (const WeightedLoss& each : sum != nullptr ? *sum : LossSum{{1, loss}})
    own += fmt::format("{}{}", own.empty() ? "" : " and ", name_of(each.loss));
  std::vector<std::string> all = replicas->gather("comparing losses", own);
  const auto is_open = [](const std::string& names) { return names.find("auto") != names.npos; };
  const bool all_have_chosen = std::erase_if(all, is_open) == 0;
  for (const std::string& theirs : all) {
    if (theirs != all[0])
      fail("the replicas' labels have made them choose both {} and {}: name the loss", all[0],
           theirs);
  }
  is_loss_settled_ = all_have_chosen;
}

std::vector<double> Trainer::State::pool_losses(bool has_run, std::vector<double> more) {
  const std::vector<double>& factors = objective.factors();
  const size_t start = more.size();
  more.resize(start + 2 * factors.size());
  for (size_t i = 0; has_run && has_loss_ && i < 2 * factors.size(); i += 2) {
    const double* term = results_[Terms].data<double>() + i;
    more[start + i] = sum_of_term(term);
    more[start + i + 1] = term[1];
  }
  if (!is_loss_settled_) compare_losses();
  sum_over(*replicas, "the loss", more);
  std::vector<double> terms(more.begin() + static_cast<ptrdiff_t>(start), more.end());
  double loss = 0;
  for (size_t i = 0; i < terms.size(); i += 2) {
    if (terms[i + 1] != 0) terms[i] /= terms[i + 1];
    loss += factors[i / 2] * terms[i];
  }
  results_.resize(std::max<size_t>(results_.size(), Terms + 1));
  results_[LossValue] = Tensor::scalar(DType::Float64, loss);
  results_[Terms] = Tensor::from({std::ssize(terms)}, terms);
  more.resize(start);
  return more;
}

void Trainer::State::step_among_replicas(int64_t samples) {
  Exchange& exchange = replication->exchange;
  std::vector<double> before, changes;
  try {
    before = statistics_of(model);
    run_or_stand_by(samples);
    if (samples > 0) {
      for (size_t i = 0; i < trained.size(); ++i)
        replication->reached[i] += results_[Reached].data<double>()[i];
    } else if (pending == 0) {
      forget_pending();
    }
    exchange.finish();
    // A mean of the changes leaves every bit of a statistic that no replica has changed.
    changes = statistics_of(model);
    for (size_t i = 0; i < before.size(); ++i) {
      changes[i] = changes[i] == before[i]
                       ? 0
                       : (changes[i] - before[i]) * static_cast<double>(samples) /
                             static_cast<double>(all_samples_);
    }
    changes.push_back(scaler.is_active() ? sums.at("not_finite").item() : 0);
    changes = pool_losses(samples > 0, std::move(changes));
    for (size_t i = 0; i < before.size(); ++i)
      changes[i] = before[i] + (changes.back() == 0 ? changes[i] : 0);
    set_statistics(model, changes.data());
    if (!is_fitting) place.reset();
    if (++pending == options.accumulate) update_among_replicas(true);
  } catch (...) {
    exchange.finish();  // The others are waiting for the buckets.
    if (!before.empty()) set_statistics(model, before.data());
    forget_pending();
    throw;
  }
}

void Trainer::State::update_among_replicas(bool is_exchanged) try {
  if (!is_exchanged) {
    replicas->barrier("the last update of an epoch");
    replication->exchange.open();
    replication->exchange.finish();
  }
  std::vector<double> numbers = replication->reached;
  for (const auto& [name, sum] : sums) {
    if (!is_gradient_key(name)) numbers.push_back(sum.item());
  }
  sum_over(*replicas, "the counts of an update", numbers);
  const double* number = numbers.data();
  for (double& reached : replication->reached) reached = *number++;
  for (const auto& [name, sum] : sums) {
    if (!is_gradient_key(name)) *sum.data<double>() = *number++;
  }
  run_update();
  std::ranges::fill(replication->reached, 0);
  std::vector<double> outcome{update_results_[0].item()};
  const bool is_applied = outcome[0] >= 0;
  if (replication->is_sharded() && is_applied) {
    sum_over(*replicas, "joining the weights", outcome);
    for (size_t i = 0; i < trained.size(); ++i) {
      if (numbers[i] > 0) replication->start_joining(i, trained[i]->storage());
    }
    replication->exchange.wait_for_gathering();
  }
  record_update(static_cast<int64_t>(outcome[0]));
} catch (...) {
  forget_pending();
  throw;
}

void Trainer::State::gradients_among_replicas(int64_t samples) {
  run_or_stand_by(samples);
  results_.resize(FirstGradient + trained.size());
  for (size_t i = 0; i < trained.size(); ++i) {
    const Tensor& like = trained[i]->storage();
    Tensor& gradient = results_[FirstGradient + i];
    if (samples == 0) gradient = Tensor::zeros(like.dtype(), like.shape());
    sum_over(*replicas, "a gradient", gradient);
  }
}

}  // namespace onnxgrad
