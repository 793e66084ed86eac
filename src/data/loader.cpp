// Shuffling, splitting, and reading ahead.
#include "data/loader.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>

#include "core/fail.hpp"
#include "core/platform/process.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "data/arrays/arrays.hpp"
#include "data/classes.hpp"

namespace onnxgrad::data {
namespace {

constexpr uint64_t kSplitKey = 0;
constexpr int64_t kMostSamples = int64_t{1} << 32;

constexpr int64_t kMostSurveyed = int64_t{1} << 22;  // The element limit of Loader::array.

/// The batch with that number, or nothing past the end.
using BatchAt = std::function<std::optional<Tensors>(int64_t)>;

/// One replica's part of a batch. `part` is its index, and the number of replicas.
std::span<const int64_t> rows_in_batch(std::span<const int64_t> order, int64_t index, int64_t size,
                                       std::pair<int64_t, int64_t> part) {
  const auto rows = order.subspan(index * size, std::min(size, std::ssize(order) - index * size));
  const int64_t first = ceil_div(std::ssize(rows) * part.first, part.second),
                end = ceil_div(std::ssize(rows) * (part.first + 1), part.second);
  return rows.subspan(first, end - first);
}

/// Prefetches the next batch on another thread while the current one is used.
class ReadAhead {
 public:
  ReadAhead(BatchAt batch_at, int64_t first) : batch_at_(std::move(batch_at)), next_(first) {}
  ~ReadAhead() { forget_if_forked(); }
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;

  std::optional<Tensors> next() {
    forget_if_forked();
    std::optional<Tensors> batch = coming_.valid() ? coming_.get() : batch_at_(next_);
    // With `deferred`, the batch is read on demand if no thread can be started.
    if (batch)
      coming_ =
          std::async(std::launch::async | std::launch::deferred, std::ref(batch_at_), ++next_);
    return batch;
  }

 private:
  /// A forked child lacks the prefetching thread, and even the future's destructor would wait for
  /// it. So the future is overwritten without being destroyed.
  void forget_if_forked() {
    if (std::exchange(process_, process_id()) != process_id()) std::construct_at(&coming_);
  }

  BatchAt batch_at_;
  int64_t next_;
  int process_ = process_id();
  std::future<std::optional<Tensors>> coming_;
};

}  // namespace

std::optional<Dataset> dataset_of(const Data& data) {
  if (const auto* path = std::get_if<std::filesystem::path>(&data)) return Dataset{*path};
  const auto* dataset = std::get_if<Dataset>(&data);
  return dataset != nullptr ? std::optional(*dataset) : std::nullopt;
}

Loader::Loader(const Data& data, const Wanted& wanted, std::string purpose)
    : name_(std::move(purpose)), labels_key_(wanted.labels.empty() ? "" : wanted.labels[0]) {
  if (const auto* arrays = std::get_if<Tensors>(&data)) {
    samples_ = within(name_, [&] { return samples_of({*arrays}, wanted); });
  } else if (const std::optional<Dataset> dataset = dataset_of(data)) {
    name_ = dataset->path.string();
    samples_ = open_samples(*dataset, wanted);
  } else {
    batches_ = std::get<Batches>(data);
    samples_.preprocessing = wanted.preprocessing;
  }
  if (samples_.task.empty()) samples_.task = wanted.task;
  if (samples_.count > kMostSamples)
    fail("{}: {} samples are over the limit of 2^32", name_, samples_.count);
  rows_.resize(samples_.count);
  std::iota(rows_.begin(), rows_.end(), 0);
  if (!wanted.takes_classes || !samples_.preprocessing.classes.empty()) return;
  if (const Tensor labels = array(wanted.labels[0]); labels.defined())
    samples_.preprocessing.classes = renumbered_classes(labels, wanted);
}

Loader::Loader(Samples samples) : samples_(std::move(samples)), rows_(samples_.count) {
  std::iota(rows_.begin(), rows_.end(), 0);
}

void Loader::set_batch_size(int64_t size) {
  if (size < 1) fail("the batch size must be at least 1, but is {}", size);
  batch_size_ = std::min(size, kMaxElements);
}

void Loader::rescale(const std::vector<double>& mean, const std::vector<double>& deviation) {
  Samples scaled = samples_.rescaled(mean, deviation);
  scaled.task = samples_.task;
  scaled.heading = samples_.heading;
  samples_ = std::move(scaled);
}

Tensors Loader::sample(int64_t count) const {
  return samples_.gather(some(count).rows_, std::nullopt);
}

Tensors Loader::largest_sample(int64_t count) const {
  if (!samples_.bucket_of) return sample(count);
  return samples_.gather(std::vector(count, std::ranges::max(rows_, {}, samples_.bucket_of)),
                         std::nullopt);
}

Tensor Loader::array(const std::string& name) const {
  const Tensor first = samples_.array ? samples_.array(name, std::span(rows_).first(1)) : Tensor();
  if (!first.defined()) return {};
  const int64_t most = std::max<int64_t>(kMostSurveyed / std::max<int64_t>(first.size(), 1), 16);
  return most >= size() ? samples_.array(name, rows_) : samples_.array(name, some(most).rows_);
}

std::vector<int64_t> Loader::shuffled(std::optional<uint64_t> key) const {
  std::vector<int64_t> order = rows_;
  for (size_t i = order.size(); key && i > 1; --i)
    std::swap(order[i - 1], order[random_bits(*key, i) % i]);
  return order;
}

void Loader::group_by_length(std::vector<int64_t>& order, std::optional<uint64_t> key) const {
  std::ranges::stable_sort(order, {}, samples_.bucket_of);
  const auto batch = [&](int64_t index) { return order.begin() + index * batch_size_; };
  for (int64_t count = std::ssize(order) / batch_size_; key && count > 1; --count) {
    const auto other = static_cast<int64_t>(random_bits(~*key, count) % count);
    if (other != count - 1) std::swap_ranges(batch(count - 1), batch(count), batch(other));
  }
}

Loader Loader::some(int64_t count) const {
  Loader part = *this;
  part.rows_ = shuffled(kSplitKey);
  part.rows_.resize(std::min(count, std::ssize(rows_)));
  std::ranges::sort(part.rows_);
  return part;
}

Loader Loader::gathering_by(decltype(Samples::gather) gather) const {
  Loader copy = *this;
  copy.samples_.gather = std::move(gather);
  if (samples_.kind == Samples::OfImages) copy.samples_.kind = Samples::OfArrays;
  return copy;
}

Loader Loader::only(std::vector<int64_t> rows) const {
  Loader part(samples_);
  part.name_ = name_;
  part.labels_key_ = labels_key_;
  part.batch_size_ = batch_size_;
  part.part_ = part_;
  part.rows_ = std::move(rows);
  return part;
}

Loader Loader::split_off(Split split) {
  const double share = split.share;
  if (!(share > 0 && share < 1))
    fail("the share for validation must be between 0 and 1, but is {}", share);
  if (batches_) fail("batches cannot be split for validation: give that data apart");
  const int64_t count = std::max(std::llround(share * static_cast<double>(rows_.size())), 1LL);
  if (count + samples_.overlap >= size())
    fail("{}holding out {} of its {} samples leaves none to train on",
         name_.empty() ? "" : name_ + ": ", share, size());
  const auto first = samples_.time_order < 0 ? rows_.begin() : rows_.end() - count;
  Loader part =
      split.is_at_end || samples_.time_order != 0 ? only({first, first + count}) : some(count);
  part.name_ += " (held out)";
  std::erase_if(rows_, [&](int64_t row) { return std::ranges::binary_search(part.rows_, row); });
  rows_.resize(size() - samples_.overlap);
  return part;
}

std::vector<std::vector<int64_t>> Loader::rows_of_batches() const {
  std::vector<int64_t> order = rows_;
  if (samples_.bucket_of) group_by_length(order, std::nullopt);
  std::vector<std::vector<int64_t>> all;
  for (int64_t index = 0; index < batch_count().value_or(0); ++index) {
    const std::span<const int64_t> rows = rows_in_batch(order, index, batch_size_, part_);
    all.emplace_back(rows.begin(), rows.end());
  }
  return all;
}

std::optional<int64_t> Loader::batch_count() const {
  return batches_ ? std::nullopt : std::optional(ceil_div(std::ssize(rows_), batch_size_));
}

NextBatch Loader::start(std::optional<uint64_t> shuffle_key, int64_t skipped,
                        bool keeps_order) const {
  if (batches_) {
    NextBatch next = batches_();
    for (int64_t done = 0; done < skipped; ++done) {
      if (next()) continue;
      // Replicas need not have equally many batches.
      if (part_.second > 1) return [] { return std::nullopt; };
      fail("{} ended after {} batches, but the checkpoint is {} into its epoch", name_, done,
           skipped);
    }
    return next;
  }
  std::vector<int64_t> all = shuffled(shuffle_key);
  if (samples_.bucket_of && !keeps_order) group_by_length(all, shuffle_key);
  BatchAt batch_at = [gather = samples_.gather, order = std::move(all), shuffle_key, part = part_,
                      size = batch_size_,
                      count = batch_count().value_or(0)](int64_t index) -> std::optional<Tensors> {
    if (index >= count) return std::nullopt;
    const std::span<const int64_t> rows = rows_in_batch(order, index, size, part);
    return rows.empty() ? Tensors() : gather(rows, shuffle_key);
  };
  if (samples_.kind == Samples::OfImages)
    return [ahead = std::make_shared<ReadAhead>(std::move(batch_at), skipped)] {
      return ahead->next();
    };
  return [batch_at = std::move(batch_at), index = skipped]() mutable { return batch_at(index++); };
}

}  // namespace onnxgrad::data
