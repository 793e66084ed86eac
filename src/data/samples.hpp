// Data whose samples can be read in any order, whatever holds them.
#pragma once

#include <span>

#include "core/files.hpp"
#include "onnxgrad/data.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::data {

/// How a model's training data was read, so that other data is read alike. Each may be empty.
struct Conventions {
  std::vector<std::string> classes{}, columns{};
  std::vector<int64_t> image_size{};
  std::vector<double> mean{}, std{};
};

/// What a model needs of its data.
struct Wanted {
  std::vector<ValueInfo> inputs{};
  std::vector<std::string> labels{};  // Their keys in a batch.
  std::optional<int64_t> outputs{};   // For each sample, if the file declares it.
  Conventions conventions{};
  bool is_training = false;  // Only then may the data bring new classes and columns.

  std::vector<std::string> keys() const;
};

struct Samples {
  int64_t count = 0;
  /// With a key, the samples may be varied at random, each by its row and that key.
  std::function<Tensors(std::span<const int64_t> rows, std::optional<uint64_t> key)> gather{};
  bool is_slow = false;
  Conventions conventions{};
  std::string summary{};  // Of the choices that were made in reading.
};

/// Arrays that may lie in files, and at any address. They must not be written.
struct MappedArrays {
  Tensors tensors;
  std::vector<std::shared_ptr<const MappedFile>> files{};
};

/// Only the arrays that are wanted are used.
Samples samples_of(MappedArrays arrays, const Wanted& wanted);
Samples open_samples(const Dataset& dataset, const Wanted& wanted);

/// The model's classes, in the order of its outputs, given the distinct names that data has.
std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted);

}  // namespace onnxgrad::data
