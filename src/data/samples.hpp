// A random-access interface to a data set, whether it is arrays, a CSV file or a folder of images.
// Each reader fills in a Samples, and the Loader makes batches from it.
#pragma once

#include <span>

#include "onnxgrad/data.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::data {

/// Preprocessing metadata: how a model's training data was read, so that other data is read in the
/// same way. Each field may be empty.
struct Preprocessing {
  std::vector<std::string> classes{}, columns{};
  std::vector<int64_t> image_size{};
  std::vector<double> mean{}, std{};
  std::vector<std::string> task{};      // The one that a text model's head was trained for.
  std::vector<std::string> channels{};  // kBgr, unless they are red, green and blue.
};
inline const std::vector<std::string> kBgr{"blue", "green", "red"};

struct Samples;

/// What a model needs of its data.
struct Wanted {
  std::vector<ValueInfo> inputs{};
  std::vector<std::string> labels{};  // The labels' keys in a batch.
  std::optional<int64_t> outputs{};   // Per sample, if the model's file declares it.
  Preprocessing preprocessing{};
  bool is_training = false;  // Only then may the data bring new classes and columns.
  /// Whether the loss can treat labels as classes, and the label that it ignores.
  bool takes_classes = false;
  int64_t ignore_index = -100;

  /// For a model that takes token ids: reads a file of texts.
  std::function<Samples(const Dataset&, const Wanted&)> read_text{};
  bool has_tokenizer = false;  // Then a table holds texts too.

  std::vector<std::string> keys() const;
};

struct Samples {
  int64_t count = 0;
  /// Reads those rows as one batch. With a key, each sample may be augmented at random, seeded by
  /// its row and that key.
  std::function<Tensors(std::span<const int64_t> rows, std::optional<uint64_t> key)> gather{};
  /// One array of such a batch, without decoding any image. Undefined if there is none.
  std::function<Tensor(const std::string& name, std::span<const int64_t> rows)> array{};
  /// A fingerprint of the data, to notice other data when a run is resumed.
  std::function<uint32_t()> checksum{};
  /// Returns the same samples with another normalization. It is set only for images whose mean and
  /// std neither the user nor the model has given.
  std::function<Samples(const std::vector<double>& mean, const std::vector<double>& std)>
      rescaled{};
  /// For texts: the lengths that a row is padded to, in the encoder and in any decoder.
  std::function<std::pair<int64_t, int64_t>(int64_t row)> bucket_of{};
  enum Kind : uint8_t { OfArrays, OfTable, OfImages, OfText } kind = OfArrays;
  std::string_view task{};  // The name of the one that texts were read for.
  bool has_named_labels = false;
  Preprocessing preprocessing{};
  std::string summary{};               // Tells the user how the data was interpreted.
  std::vector<std::string> skipped{};  // Each damaged file that is left out, and the cause.
};

Samples open_samples(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
