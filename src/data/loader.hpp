// Passes over data of any kind, in batches.
#pragma once

#include "onnxgrad/data.hpp"

namespace onnxgrad::data {

class Loader {
 public:
  /// Of whole arrays, only `keys` are used. `purpose` names the data in messages, if no file does.
  Loader(const Data& data, const std::vector<std::string>& keys, int64_t batch_size,
         std::string purpose);

  /// Whole arrays are shuffled if there is a key. Their last batch may be short.
  NextBatch start(std::optional<uint64_t> shuffle_key, int64_t skipped = 0) const;
  /// Known only for whole arrays.
  std::optional<int64_t> batch_count() const;
  const std::string& name() const { return name_; }

 private:
  void take_arrays(const Tensors& arrays, const std::vector<std::string>& keys);

  std::string name_;
  int64_t batch_size_;
  Batches batches_;
  Tensors arrays_;
  int64_t samples_ = 0;
};

}  // namespace onnxgrad::data
