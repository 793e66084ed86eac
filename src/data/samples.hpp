// Data whose samples can be read in any order, whatever holds them.
#pragma once

#include <span>

#include "onnxgrad/data.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::data {

/// How a model's training data was read, so that other data is read alike. Each may be empty.
struct Preprocessing {
  std::vector<std::string> classes{}, columns{};
  std::vector<int64_t> image_size{};
  std::vector<double> mean{}, std{};
  std::vector<std::string> channels{};  // kBgr, unless they are red, green and blue.
};
inline const std::vector<std::string> kBgr{"blue", "green", "red"};

/// What a model needs of its data.
struct Wanted {
  std::vector<ValueInfo> inputs{};
  std::vector<std::string> labels{};  // Their keys in a batch.
  std::optional<int64_t> outputs{};   // For each sample, if the file declares it.
  Preprocessing preprocessing{};
  bool is_training = false;  // Only then may the data bring new classes and columns.
  /// Whether the loss can take the labels for classes, and the label that it skips.
  bool takes_classes = false;
  int64_t ignore_index = -100;

  std::vector<std::string> keys() const;
};

struct Samples {
  int64_t count = 0;
  /// With a key, the samples may be varied at random, each by its row and that key.
  std::function<Tensors(std::span<const int64_t> rows, std::optional<uint64_t> key)> gather{};
  /// One array of such a batch, without the cost of images. Undefined if there is none.
  std::function<Tensor(const std::string& name, std::span<const int64_t> rows)> array{};
  /// Tells these samples from others, when a run is resumed.
  std::function<uint32_t()> checksum{};
  /// Only for images whose scale nothing has settled: the same with another mean and deviation.
  std::function<Samples(const std::vector<double>& mean, const std::vector<double>& std)>
      rescaled{};
  enum Kind : uint8_t { OfArrays, OfTable, OfImages } kind = OfArrays;
  bool has_named_labels = false;
  Preprocessing preprocessing{};
  std::string summary{};               // Of the choices that were made in reading.
  std::vector<std::string> skipped{};  // Each damaged file that is left out, and the cause.
};

Samples open_samples(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
