// A random-access interface to a data set, whether it is arrays, a CSV file or a folder of images.
// Each reader fills in a Samples, and the Loader makes batches from it.
#pragma once

#include <span>

#include "onnx/edit/columns.hpp"
#include "onnxgrad/data.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::data {

/// Preprocessing metadata: how a model's training data was read, so that other data is read in the
/// same way. Each field may be empty.
struct Preprocessing {
  std::vector<std::string> classes{}, columns{};
  std::vector<int64_t> image_size{};
  std::vector<double> mean{}, std{};
  std::vector<std::string> task{};      // The one that the model's head was trained for.
  std::vector<std::string> channels{};  // kBgr, unless they are red, green and blue.
  /// How an image gets the input's shape: "stretch", "cover" or "letterbox". Then its filter:
  /// "bilinear" or "bicubic".
  std::vector<std::string> image_fit{};
  std::vector<double> image_crop{};        // The share of each side that a centre crop then keeps.
  std::vector<std::string> mask_values{};  // Of each class: a number, or a colour such as #ff0000.
  std::vector<std::string> label_columns{};
  onnx::ColumnEncodings encodings{};  // One for each of the input's columns.
  std::vector<int64_t> window{};      // The steps of a series in one sample.
};
inline const std::vector<std::string> kBgr{"blue", "green", "red"};

struct Samples;
class ImageSamples;

/// The samples to hold out for validation.
struct Split {
  double share;
  bool is_at_end = false;
};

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

  std::string task{};              // If the caller has named one.
  bool is_for_validation = false;  // Of data that has parts, such as train/ and val/.

  // For tables.
  std::optional<Split> split{};  // What is held out takes no part in the columns' statistics.
  bool can_fit_first_layer = false;
  bool takes_nan = false;            // The graph fills gaps itself.
  std::vector<std::string> texts{};  // The strings that the graph compares its inputs with.

  /// Reads texts and images, which only a task can. For other data it returns nothing.
  std::function<std::optional<Samples>(const Dataset&, const Wanted&)> read_for_task{};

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
  std::string task{};      // The name of the one that they were read for, if that is settled.
  int64_t quantities = 0;  // For each sample, if they were read for a regression.
  /// What `predict` calls a sample, if not its number, and what the report shows of it.
  std::function<std::string(int64_t row)> name_of{}, text_of{};
  std::shared_ptr<const ImageSamples> images{};
  int time_order = 0;   // 1 if later rows are later in time, and -1 if they are earlier.
  int64_t overlap = 0;  // How many of the next rows have some of a row's labels.
  bool has_validation_part = false;
  bool has_named_labels = false;
  Preprocessing preprocessing{};
  std::string heading{};               // Goes before the summary: the task, and what it is from.
  std::string summary{};               // Tells the user how the data was interpreted.
  std::vector<std::string> skipped{};  // Each damaged file that is left out, and the cause.
  std::vector<std::string> notes{};    // What else the user should know, whatever the command.
};

Samples open_samples(const Dataset& dataset, const Wanted& wanted);
/// Whether its extension is that of a CSV file or its like.
bool holds_table(const std::filesystem::path& path);
/// Refuses the options that have no meaning for data of that kind.
void refuse_options_beyond(Samples::Kind kind, const Dataset& dataset);

}  // namespace onnxgrad::data
