// Summing buckets of floats over the replicas.
#pragma once

#include "graph/primitives.hpp"
#include "runtime/links.hpp"
#include "runtime/replicas.hpp"

namespace onnxgrad {

/// Where each replica's range starts, and where the last ends.
using Edges = std::vector<int64_t>;

Edges even_edges(int64_t size, int replicas);

/// Each replica adds up one range of each bucket, always in the same order, and may then pass that
/// on. So all get the same bits, whatever algorithms MPI chooses. Over links, all get each whole
/// sum.
class Exchange : public ir::BucketSender {
 public:
  Exchange(Replicas& replicas, bool gathers, std::unique_ptr<Links> links = nullptr)
      : replicas_(replicas), gathers_(gathers), links_(std::move(links)) {}

  /// Returns its number. Buckets go in that order, whichever is ready first.
  int add(const Tensor& dense, Edges edges);

  /// Follows a meeting. Until then, `send` does nothing.
  void open();
  void send(int bucket) override;
  void progress() override;
  /// Sends the rest as it is, and waits.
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

  /// Of the part of a replica's range that the round under way is for.
  int64_t count_for(int replica) const;
  void start_round();
  void finish_round();

  Replicas& replicas_;
  bool gathers_;
  std::unique_ptr<Links> links_;
  std::vector<Bucket> buckets_;
  Tensor received_;  // From each other replica.
  int64_t round_size_ = 0;
  bool is_open_ = false, is_scattering_ = false;
  size_t current_ = 0;
  int64_t done_ = 0;  // Of each range of the current bucket.
};

/// Meets, and replaces the elements of a float tensor without gaps by their sums.
void sum_over(Replicas& replicas, std::string_view purpose, const Tensor& dense);
void sum_over(Replicas& replicas, std::string_view purpose, std::vector<double>& numbers);

}  // namespace onnxgrad
