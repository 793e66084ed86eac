// Passes over data of any kind, in batches.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

class Loader {
 public:
  /// `purpose` names the data in messages, if no file does.
  Loader(const Data& data, const Wanted& wanted, int64_t batch_size, std::string purpose);

  /// Takes out that share of the samples. They are the same ones in every run.
  Loader split_off(double share);
  /// At most that many samples, from all over.
  Loader some(int64_t count) const;

  /// From now on, each batch is only this part of it, or empty if that has no samples. Batches stay
  /// as they are.
  void take_part(int index, int parts) { part_ = {index, parts}; }

  /// With a key, all but Batches are shuffled, and images varied. The last batch may be short.
  NextBatch start(std::optional<uint64_t> shuffle_key, int64_t skipped = 0) const;
  /// Known for all but Batches.
  std::optional<int64_t> batch_count() const;
  const std::string& name() const { return name_; }
  const Samples& samples() const { return samples_; }

 private:
  std::vector<int64_t> shuffled(std::optional<uint64_t> key) const;

  std::string name_;
  int64_t batch_size_;
  Batches batches_;
  Samples samples_;
  std::vector<int64_t> rows_;
  std::pair<int64_t, int64_t> part_{0, 1};
};

}  // namespace onnxgrad::data
