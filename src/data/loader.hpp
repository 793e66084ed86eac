// The data loader: it iterates over any kind of data in batches, with shuffling, a validation
// split, and sharding among replicas. `Batches` is the caller's own source of ready-made batches,
// which is passed through unchanged.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// The file or folder that `data` names, or nothing if it is arrays in memory or Batches.
std::optional<Dataset> dataset_of(const Data& data);

class Loader {
 public:
  /// `purpose` names the data in messages, if no file does.
  Loader(const Data& data, const Wanted& wanted, std::string purpose);
  explicit Loader(Samples samples);

  /// The default is 1.
  void set_batch_size(int64_t size);
  int64_t batch_size() const { return batch_size_; }
  /// Changes the normalization of images. Only if `samples().rescaled` is set.
  void rescale(const std::vector<double>& mean, const std::vector<double>& deviation);

  /// Moves that fraction of the samples to a new loader. They are the same ones in every run, and
  /// of samples in order of time, the latest.
  Loader split_off(Split split);
  /// A loader for those rows, in that order.
  Loader only(std::vector<int64_t> rows) const;
  /// A loader for a fixed pseudo-random subset of at most `count` samples.
  Loader some(int64_t count) const;
  /// The same batches of rows, as `gather` reads them from memory.
  Loader gathering_by(decltype(Samples::gather) gather) const;

  /// Shards among replicas: each later batch is cut into `parts`, and only part `index` is read.
  /// That part may be empty. Batches are not cut.
  void take_part(int index, int parts) { part_ = {index, parts}; }

  /// Starts an epoch, after its first `skipped` batches. A key seeds the shuffling (except of
  /// Batches) and the augmentation of images. The last batch may be short.
  /// Texts of like lengths share a batch, unless `keeps_order`.
  NextBatch start(std::optional<uint64_t> shuffle_key, int64_t skipped = 0,
                  bool keeps_order = false) const;
  /// The rows of this replica's part, as `start` without a key gives them, batch by batch.
  std::vector<std::vector<int64_t>> rows_of_batches() const;
  /// The same as `sample`, but of texts it takes the longest.
  Tensors largest_sample(int64_t count) const;
  /// The first labels' array for all samples, if they have one row each.
  Tensor all_labels() const { return samples_.array(labels_key_, rows_); }
  const std::vector<int64_t>& rows() const { return rows_; }
  /// At most that many samples as one batch, the same on each replica. Not for Batches.
  Tensors sample(int64_t count) const;
  /// One named array for all samples, or for a pseudo-random subset if it has many millions of
  /// elements. Undefined for images, for Batches, and for a name that the data lacks.
  Tensor array(const std::string& name) const;
  /// The number of samples, less those split off. It is 0 for Batches.
  int64_t size() const { return std::ssize(rows_); }
  /// Known for all but Batches.
  std::optional<int64_t> batch_count() const;
  const std::string& name() const { return name_; }
  const Samples& samples() const { return samples_; }

 private:
  std::vector<int64_t> shuffled(std::optional<uint64_t> key) const;

  /// Sorts by bucket, and then shuffles the whole batches.
  void group_by_length(std::vector<int64_t>& order, std::optional<uint64_t> key) const;

  std::string name_, labels_key_;
  int64_t batch_size_ = 1;
  Batches batches_;
  Samples samples_;
  std::vector<int64_t> rows_;               // The indices into `samples_` that this loader covers.
  std::pair<int64_t, int64_t> part_{0, 1};  // The index and the count, from `take_part`.
};

}  // namespace onnxgrad::data
