// Setting up the replicas, and the sequence of collectives in a data-parallel step.
#include "train/distributed/distributed.hpp"

#include <set>

#include "core/platform/threads.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "runtime/pin_window.hpp"
#include "runtime/shards.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// All running statistics, concatenated.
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

std::unique_ptr<Strategy> distributed_strategy(Trainer::State& state, Replicas& replicas) {
  return std::make_unique<Distributed>(state, replicas);
}

FileContents Distributed::broadcast(std::string_view purpose, FileContents given,
                                    std::string& room) {
  constexpr size_t kAtOnce = 16 << 20;
  const size_t size = std::stoull(gather(purpose, std::to_string(given.bytes.size()))[0]);
  if (!is_leader()) {
    if (size > kAtOnce && (state_.options.shard_weights ||
                           std::cmp_greater(2 * size, spare_memory(state_.options.max_memory))))
      given.file = std::make_shared<const MappedFile>(size);
    given.bytes = given.file ? given.file->bytes() : room.assign(size, '\0');
  }
  for (size_t done = 0; done < size; done += kAtOnce) {
    const std::string_view part = given.bytes.substr(done, kAtOnce);
    replicas_.broadcast(purpose, {{const_cast<char*>(part.data()), part.size()}});
    if (given.file) given.file->release_pages();
  }
  return given;
}

void Distributed::join() {
  if (replication_) return;
  check_same_config(replicas_, config_of(state_.model, state_.options, state_.trained));
  const std::string cores = name_of_cores();
  share_cores(
      static_cast<int>(std::ranges::count(replicas_.gather("sharing cores", cores), cores)));
  replication_.emplace(replicas_, state_.model.device.link(replicas_), state_.model.proto.graph,
                       state_.trained, state_.options);
  for (size_t term = 0; term < state_.objective.factors().size(); ++term) {
    replication_->add_part(std::to_string(term), state_.accumulator.sums);
    state_.accumulator.sums[fmt::format("{}/weight", term)] = Tensor::scalar(DType::Float64, 0);
  }
  for (const auto& [member, name] : kCounts) {
    if (state_.scaler.is_active())
      state_.accumulator.sums[name] = Tensor::scalar(DType::Float64, 0);
  }
  replication_->exchange.clear();  // It uses the buckets' pages, so that planning sees them.
  copy_weights();
}

void Distributed::copy_weights() {
  // Mostly all have loaded one file, where its weights can then stay.
  std::vector<const onnx::Weight*> weights;
  std::string own;
  for (const onnx::Weight& weight : state_.model.weights.all()) {
    if (weight.leader != nullptr || Pageable::home_of(weight.storage()) == Pageable::Replicas)
      continue;
    weights.push_back(&weight);
    own += digest_of({{"", weight.storage()}}) + " ";
  }
  std::vector<std::string> all = replicas_.gather("comparing the weights", own);
  for (const onnx::Weight* weight : weights) {
    std::set<std::string> digests;
    for (std::string& theirs : all) digests.insert(take_until(theirs, ' '));
    if (digests.size() == 1) continue;
    const Tensor value = widened(weight->storage()).clone();
    replicas_.broadcast("copying the weights", {bytes_of(value)});
    const Tensor& target = state_.model.storage_for(*weight, value, state_.options.max_memory);
    make_room_for({target}, state_.options.max_memory);
    target.copy_from(value);
  }
}

void Distributed::shard_weights() {
  if (!state_.options.shard_weights) return;
  std::vector<std::pair<Tensor, Edges>> weights;
  for (size_t i = 0; i < state_.trained.size(); ++i)
    weights.emplace_back(state_.trained[i]->storage(), replication_->edges_of(i));
  state_.model.sharded_among = &replicas_;
  // Other trainers' pieces are then out of date.
  state_.model.edits += shard(replicas_, weights) ? 1 : 0;
}

size_t Distributed::bytes_in_flight() const {
  if (!state_.options.shard_weights || !replication_) return 0;
  return kLookahead + Exchange::kMostUnderWay + replication_->largest_bucket_bytes();
}

void Distributed::leave() {
  if (!replication_) return;
  replication_.reset();
  state_.accumulator = {};
}

void Distributed::forget_pending() {
  if (!replication_) return Strategy::forget_pending();
  state_.accumulator.pending = 0;
  for (const auto& [name, sum] : state_.accumulator.sums) {
    if (!is_gradient_key(name)) *sum.data<double>() = 0;
  }
  replication_->exchange.clear();
  std::ranges::fill(replication_->reached, 0);
}

void Distributed::run(const Tensors& batch) {
  if (state_.inputs.purpose == Purpose::Step) return step(feed_batch(batch));
  if (state_.inputs.purpose == Purpose::Gradients) return gradients(feed_batch(batch));
  if (!batch.empty()) state_.inputs.fill(batch);
  batch.empty() || state_.inputs.feed.samples() == 0 ? state_.runner.results.clear()
                                                     : state_.runner.run();
}

int64_t Distributed::feed_batch(const Tensors& batch) {
  if (!batch.empty()) state_.inputs.fill(batch);
  const int64_t samples = batch.empty() ? 0 : state_.inputs.feed.samples();
  std::vector<double> all{static_cast<double>(samples),
                          static_cast<double>(state_.inputs.output_gradients->size())};
  sum_over(
      replicas_,
      fmt::format("{} {}.{} with lr {}",
                  state_.inputs.purpose == Purpose::Step ? "step" : "the gradients of step",
                  state_.steps + 1, state_.accumulator.pending + 1, state_.lr.after(state_.steps)),
      all);
  all_samples_ = static_cast<int64_t>(all[0]);
  if (all_samples_ == 0) fail("the batch has no samples");
  if (all[1] > 0 && state_.inputs.purpose == Purpose::Step) {
    replication_->add_part("given", state_.accumulator.sums);
    replicas_.barrier("output gradients");
  }
  return samples;
}

void Distributed::weigh(const Tensor& weights) {
  sum_over(replicas_, "counting labels", weights);
  has_weighed_ = true;
  // With sharded weights, no replica has room for all the sums of several micro-batches.
  if (state_.inputs.purpose == Purpose::Step &&
      (state_.accumulator.pending + 1 == state_.options.accumulate || state_.options.shard_weights))
    replication_->exchange.open();
}

void Distributed::run_or_stand_by(int64_t samples) {
  const auto weigh_nothing = [&] {
    if (!has_weighed_)
      weigh(Tensor::zeros(DType::Float64, {std::ssize(state_.objective.factors())}));
  };
  has_weighed_ = false;
  if (!state_.inputs.has_loss) weigh_nothing();
  if (samples > 0) state_.runner.run();
  weigh_nothing();
}

void Distributed::compare_losses() {
  const Loss loss = state_.objective.loss();
  std::string own;

  for (const WeightedLoss& each : loss.name == "sum" ? loss.terms : LossSum{{1, loss}})
    own += fmt::format("{}{}", own.empty() ? "" : " and ", name_of(each.loss));
  std::vector<std::string> all = replicas_.gather("comparing losses", own);
  const auto is_open = [](const std::string& names) { return names.find("auto") != names.npos; };
  const bool all_have_chosen = std::erase_if(all, is_open) == 0;
  for (const std::string& theirs : all) {
    if (theirs != all[0])
      fail("the replicas' labels have made them choose both {} and {}: name the loss", all[0],
           theirs);
  }
  is_loss_settled_ = all_have_chosen;
}

std::vector<double> Distributed::pool_losses(bool has_run, std::vector<double> more) {
  const std::vector<double>& factors = state_.objective.factors();
  const size_t start = more.size();
  more.resize(start + 2 * factors.size());
  for (size_t i = 0; has_run && state_.inputs.has_loss && i < 2 * factors.size(); i += 2) {
    const double* term = state_.runner.results[result::kTerms].data<double>() + i;
    more[start + i] = sum_of_term(term);
    more[start + i + 1] = term[1];
  }
  if (!is_loss_settled_) compare_losses();
  sum_over(replicas_, "the loss", more);
  std::vector<double> terms(more.begin() + static_cast<ptrdiff_t>(start), more.end());
  double loss = 0;
  for (size_t i = 0; i < terms.size(); i += 2) {
    if (terms[i + 1] != 0) terms[i] /= terms[i + 1];
    loss += factors[i / 2] * terms[i];
  }
  state_.runner.results.resize(std::max<size_t>(state_.runner.results.size(), result::kTerms + 1));
  state_.runner.results[result::kLoss] = Tensor::scalar(DType::Float64, loss);
  state_.runner.results[result::kTerms] = Tensor::from({std::ssize(terms)}, terms);
  more.resize(start);
  return more;
}

void Distributed::step(int64_t samples) {
  Exchange& exchange = replication_->exchange;
  std::vector<double> before, changes;
  try {
    before = statistics_of(state_.model);
    run_or_stand_by(samples);
    if (samples > 0) {
      for (size_t i = 0; i < state_.trained.size(); ++i)
        replication_->reached[i] += state_.runner.results[result::kReached].data<double>()[i];
    } else if (state_.accumulator.pending == 0) {
      forget_pending();
    }
    exchange.finish();
    // Average the replicas' changes, weighted by samples, and not their values. A statistic that no
    // replica has changed then keeps every bit.
    changes = statistics_of(state_.model);
    for (size_t i = 0; i < before.size(); ++i) {
      changes[i] = changes[i] == before[i]
                       ? 0
                       : (changes[i] - before[i]) * static_cast<double>(samples) /
                             static_cast<double>(all_samples_);
    }
    changes.push_back(state_.scaler.is_active() ? state_.accumulator.sums.at("not_finite").item()
                                                : 0);
    changes = pool_losses(samples > 0, std::move(changes));
    for (size_t i = 0; i < before.size(); ++i)
      changes[i] = before[i] + (changes.back() == 0 ? changes[i] : 0);
    set_statistics(state_.model, changes.data());
    if (!state_.is_fitting) state_.place.reset();
    if (++state_.accumulator.pending == state_.options.accumulate) update(true);
  } catch (...) {
    exchange.finish();  // The others are waiting for the buckets.
    if (!before.empty()) set_statistics(state_.model, before.data());
    forget_pending();
    throw;
  }
}

void Distributed::update(bool is_exchanged) try {
  if (!is_exchanged) {
    replicas_.barrier("the last update of an epoch");
    replication_->exchange.open();
    replication_->exchange.finish();
  }
  std::vector<double> numbers = replication_->reached;
  for (const auto& [name, sum] : state_.accumulator.sums) {
    if (!is_gradient_key(name)) numbers.push_back(sum.item());
  }
  sum_over(replicas_, "the counts of an update", numbers);
  const double* number = numbers.data();
  for (double& reached : replication_->reached) reached = *number++;
  for (const auto& [name, sum] : state_.accumulator.sums) {
    if (!is_gradient_key(name)) *sum.data<double>() = *number++;
  }
  std::string kind;
  for (const double reached : replication_->reached) kind += reached > 0 ? '1' : '0';
  state_.runner.run_update(kind);
  std::ranges::fill(replication_->reached, 0);
  const bool is_applied = state_.runner.update_results[0].item() != 0;
  std::vector<double> nonfinite{state_.runner.update_results[1].item()};
  if (replication_->is_sharded() && is_applied) {
    sum_over(replicas_, "joining the weights", nonfinite);
    for (size_t i = 0; i < state_.trained.size(); ++i) {
      const Tensor& weight = state_.trained[i]->storage();
      if (Pageable::home_of(weight) == Pageable::Replicas) {
        Pageable::of(weight)->invalidate();
      } else if (numbers[i] > 0) {
        Pin::use(weight, true);
        replication_->start_joining(i, weight);
        // One in a scratch file is pinned only for a while.
        if (Pageable::home_of(weight) != Pageable::Memory)
          replication_->exchange.wait_for_gathering();
      }
    }
    replication_->exchange.wait_for_gathering();
  }
  if (is_applied) state_.nonfinite.count(static_cast<int64_t>(nonfinite[0]));
  state_.record_update(is_applied);
} catch (...) {
  forget_pending();
  throw;
}

void Distributed::gradients(int64_t samples) {
  run_or_stand_by(samples);
  state_.runner.results.resize(result::kFirstGradient + state_.trained.size());
  for (size_t i = 0; i < state_.trained.size(); ++i) {
    const Tensor& like = state_.trained[i]->storage();
    Tensor& gradient = state_.runner.results[result::kFirstGradient + i];
    if (samples == 0) gradient = Tensor::zeros(wide(like.dtype()), like.shape());
    sum_over(replicas_, "a gradient", gradient);
  }
}

}  // namespace onnxgrad
