// Passes over data of any kind, in batches.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// Unless it is arrays or batches.
std::optional<Dataset> dataset_of(const Data& data);

class Loader {
 public:
  /// `purpose` names the data in messages, if no file does.
  Loader(const Data& data, const Wanted& wanted, std::string purpose);

  /// It starts as 1.
  void set_batch_size(int64_t size);
  int64_t batch_size() const { return batch_size_; }
  /// For images whose scale is open.
  void rescale(const std::vector<double>& mean, const std::vector<double>& deviation) {
    samples_ = Samples(samples_).rescaled(mean, deviation);
  }

  /// Takes out that share of the samples. They are the same ones in every run.
  Loader split_off(double share);
  /// At most that many samples, from all over.
  Loader some(int64_t count) const;

  /// From now on, each batch is only this part of it, or empty if that has no samples. Batches stay
  /// as they are.
  void take_part(int index, int parts) { part_ = {index, parts}; }

  /// With a key, all but Batches are shuffled, and images varied. The last batch may be short.
  NextBatch start(std::optional<uint64_t> shuffle_key, int64_t skipped = 0) const;
  /// At most that many samples as one batch, the same on each replica. Not for Batches.
  Tensors sample(int64_t count) const;
  /// One array of all samples, or of an even choice of them if it has many millions of elements.
  /// Undefined for images, for Batches, and for a name that the data lacks.
  Tensor array(const std::string& name) const;
  /// Of the samples that are left in it. It is 0 for Batches.
  int64_t size() const { return std::ssize(rows_); }
  /// Known for all but Batches.
  std::optional<int64_t> batch_count() const;
  const std::string& name() const { return name_; }
  const Samples& samples() const { return samples_; }

 private:
  std::vector<int64_t> shuffled(std::optional<uint64_t> key) const;

  std::string name_;
  int64_t batch_size_ = 1;
  Batches batches_;
  Samples samples_;
  std::vector<int64_t> rows_;
  std::pair<int64_t, int64_t> part_{0, 1};
};

}  // namespace onnxgrad::data
