// Predictions as text. Numbers get the digits of a float32, which is what models compute.
#include "onnxgrad/predictions.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/text/json.hpp"

namespace onnxgrad {
namespace {

std::string json_text(const std::string& text) {
  return data::Json(text).dump(-1, ' ', true, data::Json::error_handler_t::replace);
}

std::string json_text(double number) {
  return std::isfinite(number) ? fmt::format("{}", static_cast<float>(number)) : "null";
}

template <class T>
std::string json_text(const std::vector<T>& list) {
  std::vector<std::string> parts;
  for (const T& each : list) parts.push_back(json_text(each));
  return fmt::format("[{}]", fmt::join(parts, ","));
}

std::string json_of_value(const PredictedValue& value) {
  return std::visit([](const auto& each) { return json_text(each); }, value);
}

std::string table_cell(const PredictedValue& value) {
  if (std::holds_alternative<double>(value)) return to_text(value);
  const std::string text = to_text(value);
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace

std::string to_text(const PredictedValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  return text != nullptr ? *text : json_of_value(value);
}

std::string to_json(const Prediction& prediction) {
  std::vector<std::string> members;
  for (const auto& [name, value] : prediction)
    members.push_back(json_text(name) + ":" + json_of_value(value));
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

void check_predictions_path(const std::filesystem::path& path) {
  if (!contains(std::array{".jsonl", ".json", ".csv", ".tsv"},
                lowercase(path.extension().string())))
    fail("{}: predictions are written as .jsonl, .json, .csv or .tsv", path.string());
  const AtomicFile trial(path);
}

void write_predictions(const std::filesystem::path& path, const std::vector<Prediction>& rows) {
  check_predictions_path(path);
  const std::string extension = lowercase(path.extension().string());
  const bool is_list = extension == ".json", is_table = extension.ends_with("sv");
  const char* separator = extension == ".tsv" ? "\t" : ",";
  AtomicFile file(path);
  if (is_list) file.write("[\n");
  for (const Prediction& row : rows) {
    if (!is_table) {
      file.write(to_json(row) + (is_list && &row != &rows.back() ? ",\n" : "\n"));
      continue;
    }
    std::vector<std::string> names, cells;
    for (const auto& [name, value] : row) {
      names.push_back(name);
      cells.push_back(table_cell(value));
    }
    if (&row == rows.data()) file.write(fmt::format("{}\n", fmt::join(names, separator)));
    file.write(fmt::format("{}\n", fmt::join(cells, separator)));
  }
  if (is_list) file.write("]\n");
  file.commit();
}

}  // namespace onnxgrad
