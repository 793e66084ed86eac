// Shuffling, splitting, and reading ahead.
#include "data/loader.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

constexpr uint64_t kSplitKey = 0;
constexpr int64_t kMostSamples = int64_t{1} << 32;

/// Makes each batch while the one before it is used.
NextBatch read_ahead(const NextBatch& next) {
  struct Ahead {
    NextBatch next;
    std::future<std::optional<Tensors>> coming{};
  };
  return [ahead = std::make_shared<Ahead>(Ahead{next})] {
    std::optional<Tensors> batch = ahead->coming.valid() ? ahead->coming.get() : ahead->next();
    // It falls back on waiting if the system gives no thread.
    if (batch)
      ahead->coming = std::async(std::launch::async | std::launch::deferred, std::ref(ahead->next));
    return batch;
  };
}

}  // namespace

Loader::Loader(const Data& data, const Wanted& wanted, int64_t batch_size, std::string purpose)
    : name_(std::move(purpose)), batch_size_(std::min(batch_size, kMaxElements)) {
  if (batch_size < 1) fail("the batch size must be at least 1, but is {}", batch_size);
  if (const auto* arrays = std::get_if<Tensors>(&data)) {
    samples_ = within(name_, [&] { return samples_of({*arrays}, wanted); });
  } else if (const auto* batches = std::get_if<Batches>(&data)) {
    batches_ = *batches;
    samples_.conventions = wanted.conventions;
  } else {
    const auto* path = std::get_if<std::filesystem::path>(&data);
    const Dataset dataset = path != nullptr ? Dataset{*path} : std::get<Dataset>(data);
    name_ = dataset.path.string();
    samples_ = open_samples(dataset, wanted);
  }
  if (samples_.count > kMostSamples)
    fail("{}: {} samples are over the limit of 2^32", name_, samples_.count);
  rows_.resize(samples_.count);
  std::iota(rows_.begin(), rows_.end(), 0);
}

std::vector<int64_t> Loader::shuffled(std::optional<uint64_t> key) const {
  std::vector<int64_t> order = rows_;
  for (size_t i = order.size(); key && i > 1; --i)
    std::swap(order[i - 1], order[random_bits(*key, i) % i]);
  return order;
}

Loader Loader::some(int64_t count) const {
  Loader part = *this;
  part.rows_ = shuffled(kSplitKey);
  part.rows_.resize(std::min(count, std::ssize(rows_)));
  std::ranges::sort(part.rows_);
  return part;
}

Loader Loader::split_off(double share) {
  if (!(share > 0 && share < 1))
    fail("the share for validation must be between 0 and 1, but is {}", share);
  if (batches_) fail("batches cannot be split for validation: give that data apart");
  const int64_t count = std::max(std::llround(share * static_cast<double>(rows_.size())), 1LL);
  if (count >= std::ssize(rows_))
    fail("{}: holding out {} of its {} samples leaves none to train on", name_, share,
         rows_.size());
  Loader part = some(count);
  part.name_ += " (held out)";
  std::erase_if(rows_, [&](int64_t row) { return std::ranges::binary_search(part.rows_, row); });
  return part;
}

std::optional<int64_t> Loader::batch_count() const {
  return batches_ ? std::nullopt : std::optional(ceil_div(std::ssize(rows_), batch_size_));
}

NextBatch Loader::start(std::optional<uint64_t> shuffle_key, int64_t skipped) const {
  if (batches_) {
    NextBatch next = batches_();
    for (int64_t done = 0; done < skipped; ++done) {
      if (next()) continue;
      // Replicas need not have equally many.
      if (part_.second > 1) return [] { return std::nullopt; };
      fail("{} ended after {} batches, but the checkpoint is {} into its epoch", name_, done,
           skipped);
    }
    return next;
  }
  NextBatch next = [gather = samples_.gather, order = shuffled(shuffle_key), shuffle_key,
                    part = part_, size = static_cast<size_t>(batch_size_),
                    done = std::min<size_t>(skipped * batch_size_,
                                            rows_.size())]() mutable -> std::optional<Tensors> {
    const auto rows = std::span(order).subspan(done, std::min(size, order.size() - done));
    done += rows.size();
    if (rows.empty()) return std::nullopt;
    const int64_t first = ceil_div(std::ssize(rows) * part.first, part.second),
                  end = ceil_div(std::ssize(rows) * (part.first + 1), part.second);
    return first == end ? Tensors() : gather(rows.subspan(first, end - first), shuffle_key);
  };
  return samples_.is_slow ? read_ahead(next) : next;
}

}  // namespace onnxgrad::data
