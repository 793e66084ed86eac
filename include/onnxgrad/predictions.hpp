// What a model says about each sample.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "onnxgrad/options.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// `describe` says what the members without a comment mean.
struct PredictOptions {
  std::optional<double> threshold{};
  /// Is told, in a line each, how the data was read.
  std::function<void(const std::string&)> on_note{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Predicting);
    schema.add("threshold", threshold,
               "The least score of a box, or of one of several labels. By default, 0.5, or 0.25 "
               "for YOLO's boxes.",
               {.least = 0, .most = 1});
  }
};

/// In pixels of the image, turned upright.
struct Box {
  std::string label;
  double score, left, top, right, bottom;
};

/// The class of each pixel of the image, turned upright.
struct Mask {
  int64_t height = 0, width = 0;
  /// Run-length encoded, row after row: a class, and how many pixels have it.
  std::vector<std::pair<int32_t, int32_t>> runs;
  std::vector<std::string> classes;

  /// Row-major, with one for each pixel.
  std::vector<int32_t> pixels() const;
};

using PredictedValue = std::variant<std::string, double, std::vector<std::string>,
                                    std::vector<double>, std::vector<Box>, Mask>;
/// Named values, in order: "input", and then "label" and "score", or one of "value", "embedding",
/// "boxes" and "mask".
using Prediction = std::vector<std::pair<std::string, PredictedValue>>;

/// As one line of JSON, in ASCII.
std::string to_json(const Prediction& prediction);
/// Writes what the extension says: .jsonl, .json, .csv or .tsv. In a table, a text that a
/// spreadsheet would take for a formula gets an apostrophe in front. A folder, or for one image a
/// .png or .jpg file, gets the predictions drawn on their images.
void write_predictions(const std::filesystem::path& path, const std::vector<Prediction>& rows);
/// Refuses a path that `write_predictions` cannot write, without writing it.
void check_predictions_path(const std::filesystem::path& path);
/// A text as it is, a mask as the share of each class, and all else as in JSON.
std::string to_text(const PredictedValue& value);

}  // namespace onnxgrad
#pragma GCC visibility pop
