// What a model says about each sample.
#pragma once

#include <filesystem>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)
namespace onnxgrad {

using PredictedValue =
    std::variant<std::string, double, std::vector<std::string>, std::vector<double>>;
/// Named values, in order: "input", and then "label" and "score", or "value", or "embedding".
using Prediction = std::vector<std::pair<std::string, PredictedValue>>;

/// As one line of JSON, in ASCII.
std::string to_json(const Prediction& prediction);
/// Writes what the extension says: .jsonl, .json, .csv or .tsv. In a table, a text that a
/// spreadsheet would take for a formula gets an apostrophe in front.
void write_predictions(const std::filesystem::path& path, const std::vector<Prediction>& rows);
/// Refuses a path that `write_predictions` cannot write, without writing it.
void check_predictions_path(const std::filesystem::path& path);
/// A text as it is, and numbers and lists as in JSON.
std::string to_text(const PredictedValue& value);

}  // namespace onnxgrad
#pragma GCC visibility pop
