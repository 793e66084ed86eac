// The all-reduce of gradient buckets over data-parallel replicas, overlapped with the backward
// pass.
#pragma once

#include "core/platform/pages.hpp"
#include "graph/primitives.hpp"
#include "runtime/links.hpp"
#include "runtime/replicas.hpp"

namespace onnxgrad {

/// Where each replica's range starts, and where the last ends.
using Edges = std::vector<int64_t>;

Edges even_edges(int64_t size, int replicas);

/// A deterministic all-reduce. First comes a reduce-scatter: an all-to-all, after which each
/// replica sums its range of the bucket in a fixed order. An all-gather may follow. So all get the
/// same bits, whatever algorithms MPI chooses. With `links`, each whole bucket is all-reduced among
/// the GPUs instead.
class Exchange : public ir::BucketSender {
 public:
  /// What becomes of the other replicas' ranges: they get their sums, stay as they were sent, or
  /// become zeros that take no memory.
  enum class Others : uint8_t { Gathered, Left, Cleared };
  /// With Cleared, a `send` waits while buckets of more bytes than this are on their way.
  static constexpr size_t kMostUnderWay = 8 << 20;

  Exchange(Replicas& replicas, Others others, std::unique_ptr<Links> links = nullptr)
      : replicas_(replicas), others_(others), links_(std::move(links)) {}

  /// Registers a contiguous bucket, and returns its index. Buckets are exchanged in that order,
  /// whichever becomes ready first.
  int add(const Tensor& dense, Edges edges);

  /// Zeroes all buckets.
  void clear() const;

  /// Starts an exchange, and must follow a barrier. Until then, `send` has no effect.
  void open();
  void send(int bucket) override;
  void progress() override;
  /// Sends the remaining buckets, ready or not, and waits for all of them.
  void finish();

  /// Starts to copy each replica's range of `dense` to all others.
  void start_gathering(const Tensor& dense, const Edges& edges) const;
  void wait_for_gathering() const;

 private:
  struct Bucket {
    Tensor memory;
    Edges edges;
    DeviceCopy device_copy;
    bool is_ready = false;
  };

  /// How many elements of a replica's range the current round covers.
  int64_t count_for(int replica) const;
  /// Zeroes the other replicas' ranges, and returns this one's.
  Bytes clear_others(const Bucket& bucket) const;
  void start_round();
  void finish_round();

  Replicas& replicas_;
  Others others_;
  std::unique_ptr<Links> links_;
  std::vector<Bucket> buckets_;
  Tensor received_;  // From each other replica.
  int64_t round_size_ = 0;
  bool is_open_ = false, is_scattering_ = false;
  size_t current_ = 0;
  int64_t done_ = 0;  // Elements of each range of the current bucket that are summed.
};

/// A barrier, and then an in-place all-reduce of a contiguous float tensor.
void sum_over(Replicas& replicas, std::string_view purpose, const Tensor& dense);
void sum_over(Replicas& replicas, std::string_view purpose, std::vector<double>& numbers);

}  // namespace onnxgrad
