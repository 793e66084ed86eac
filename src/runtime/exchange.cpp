// A bucket's reduce-scatter goes in rounds, so that received data is added while still in cache.
#include "runtime/exchange.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kLargestRound = 1 << 19;  // Elements from all replicas together.
constexpr int64_t kSmallestMessage = 1 << 14, kLine = 16;

template <class T>
void add_all(T* sum, const T* parts, int64_t count, int others) {
  for (int other = 0; other < others; ++other, parts += count) {
    for (int64_t i = 0; i < count; ++i) sum[i] += parts[i];
  }
}

}  // namespace

Edges even_edges(int64_t size, int replicas) {
  Edges edges;
  for (int replica = 0; replica <= replicas; ++replica)
    edges.push_back(std::min(round_up(size * replica / replicas, kLine), size));
  return edges;
}

void Exchange::start_gathering(const Tensor& dense, const Edges& edges) const {
  if (links_) {
    char* const memory = static_cast<char*>(DeviceCopy(dense, true).on(links_->queue, true));
    const size_t size = size_of(dense.dtype());
    for (int root = 0; root < replicas_.size(); ++root) {
      if (const int64_t count = edges[root + 1] - edges[root]; count > 0)
        links_->start_broadcast(memory + edges[root] * size, count * size, root);
    }
    return;
  }
  Transport::Ranges ranges;
  for (size_t replica = 0; replica + 1 < edges.size(); ++replica) {
    ranges.starts.push_back(static_cast<int>(edges[replica]));
    ranges.counts.push_back(static_cast<int>(edges[replica + 1] - edges[replica]));
  }
  replicas_.transport().all_gather(dense.data(), std::move(ranges), size_of(dense.dtype()));
}

void Exchange::wait_for_gathering() const {
  links_ ? replicas_.wait_until([&] { return links_->is_done(); }) : replicas_.wait_for_gathering();
}

int Exchange::add(const Tensor& dense, Edges edges) {
  if (dense.size() > std::numeric_limits<int>::max())
    fail("MPI cannot exchange a tensor of {} elements: the limit is 2^31", dense.size());
  const int others = replicas_.size() - 1;
  const int64_t round = std::min(dense.size(), std::max(kLargestRound / others, kSmallestMessage));
  if (round > round_size_) received_ = Tensor(DType::Float64, {round * others});
  round_size_ = std::max(round_size_, round);
  buckets_.push_back({dense, std::move(edges), DeviceCopy(dense, links_ != nullptr)});
  if (others_ == Others::Cleared) use_small_pages(clear_others(buckets_.back()));
  // Create the device copy first, so that the gradients within the bucket share it.
  if (links_) buckets_.back().device_copy.on(links_->queue, false);
  return static_cast<int>(buckets_.size()) - 1;
}

Bytes Exchange::clear_others(const Bucket& bucket) const {
  const Bytes all = bytes_of(bucket.memory);
  const size_t size = size_of(bucket.memory.dtype()), first = bucket.edges[replicas_.rank()] * size,
               end = bucket.edges[replicas_.rank() + 1] * size;
  clear_pages(all.first(first));
  clear_pages(all.subspan(end));
  return all.subspan(first, end - first);
}

void Exchange::clear() const {
  for (const Bucket& bucket : buckets_)
    std::ranges::fill(others_ == Others::Cleared ? clear_others(bucket) : bytes_of(bucket.memory),
                      0);
}

void Exchange::open() {
  for (Bucket& bucket : buckets_) bucket.is_ready = false;
  current_ = 0;
  is_open_ = true;
}

void Exchange::send(int bucket) {
  buckets_[bucket].is_ready = true;
  if (!is_open_ || others_ != Others::Cleared) return;
  replicas_.wait_until([&] {
    progress();
    size_t bytes = 0;
    for (size_t next = current_; next < buckets_.size() && buckets_[next].is_ready; ++next)
      bytes += buckets_[next].memory.bytes();
    return bytes <= kMostUnderWay;
  });
}

int64_t Exchange::count_for(int replica) const {
  const Edges& edges = buckets_[current_].edges;
  return std::clamp<int64_t>(edges[replica + 1] - edges[replica] - done_, 0, round_size_);
}

void Exchange::start_round() {
  const Bucket& bucket = buckets_[current_];
  const int own = replicas_.rank();
  Transport::Ranges sent, received;
  for (int other = 0; other < replicas_.size(); ++other) {
    sent.starts.push_back(
        static_cast<int>(std::min(bucket.edges[other] + done_, bucket.edges.back())));
    sent.counts.push_back(static_cast<int>(other == own ? 0 : count_for(other)));
    received.starts.push_back(static_cast<int>((other - (other > own ? 1 : 0)) * count_for(own)));
    received.counts.push_back(static_cast<int>(other == own ? 0 : count_for(own)));
  }
  replicas_.transport().all_to_all(bucket.memory.data(), std::move(sent), received_.data(),
                                   std::move(received), size_of(bucket.memory.dtype()));
}

void Exchange::finish_round() {
  const Bucket& bucket = buckets_[current_];
  const int64_t count = count_for(replicas_.rank());
  const int64_t start = count == 0 ? 0 : bucket.edges[replicas_.rank()] + done_;
  if (bucket.memory.dtype() == DType::Float64) {
    add_all(bucket.memory.data<double>() + start, received_.data<double>(), count,
            replicas_.size() - 1);
  } else {
    add_all(bucket.memory.data<float>() + start, received_.data<float>(), count,
            replicas_.size() - 1);
  }
  done_ += round_size_;
  for (int replica = 0; replica < replicas_.size(); ++replica) {
    if (count_for(replica) > 0) return;
  }
  if (others_ == Others::Gathered) start_gathering(bucket.memory, bucket.edges);
  if (others_ == Others::Cleared) clear_others(bucket);
  ++current_;
  done_ = 0;
}

void Exchange::progress() {
  if (!is_open_) return;
  while (current_ < buckets_.size() && buckets_[current_].is_ready) {
    if (links_) {
      Bucket& bucket = buckets_[current_++];
      links_->start_sum(bucket.device_copy.on(links_->queue, true), bucket.memory.dtype(),
                        bucket.memory.size());
      continue;
    }
    if (!std::exchange(is_scattering_, true)) start_round();
    if (!replicas_.transport().is_done(Transport::Scattering)) break;
    is_scattering_ = false;
    finish_round();
  }
  replicas_.transport().is_done(Transport::Gathering);
}

void Exchange::finish() {
  if (!is_open_) return;
  for (Bucket& bucket : buckets_) bucket.is_ready = true;
  while (current_ < buckets_.size()) {
    replicas_.wait_until([&, before = std::pair(current_, done_)] {
      progress();
      return before != std::pair(current_, done_);
    });
  }
  wait_for_gathering();
  is_open_ = false;
}

void sum_over(Replicas& replicas, std::string_view purpose, const Tensor& dense) {
  Exchange exchange(replicas, Exchange::Others::Gathered);
  if (dense.size() > 0) exchange.add(dense, even_edges(dense.size(), replicas.size()));
  replicas.barrier(fmt::format("{}, with {} numbers", purpose, dense.size()));
  exchange.open();
  exchange.finish();
}

void sum_over(Replicas& replicas, std::string_view purpose, std::vector<double>& numbers) {
  sum_over(replicas, purpose, Tensor(DType::Float64, {std::ssize(numbers)}, {1}, numbers.data()));
}

}  // namespace onnxgrad
