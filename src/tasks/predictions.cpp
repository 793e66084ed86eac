// Predictions as text. Numbers get the digits of a float32, which is what models compute.
#include "onnxgrad/predictions.hpp"

#include <cmath>
#include <span>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/images/image_files.hpp"
#include "data/text/json.hpp"
#include "tasks/drawing.hpp"

namespace onnxgrad {
namespace {

std::string json_text(const std::string& text) {
  return data::Json(text).dump(-1, ' ', true, data::Json::error_handler_t::replace);
}

std::string json_text(double number) {
  return std::isfinite(number) ? fmt::format("{}", static_cast<float>(number)) : "null";
}

std::string json_text(const Box& box) {
  return fmt::format(R"({{"label":{},"score":{},"box":[{},{},{},{}]}})", json_text(box.label),
                     json_text(box.score), json_text(box.left), json_text(box.top),
                     json_text(box.right), json_text(box.bottom));
}

/// A list for each row of pixels.
std::string json_text(const Mask& mask) {
  const std::vector<int32_t> pixels = mask.pixels();
  std::string text = "[";
  for (int64_t row = 0; row < mask.height; ++row)
    fmt::format_to(std::back_inserter(text), "{}[{}]", row > 0 ? "," : "",
                   fmt::join(std::span(pixels).subspan(row * mask.width, mask.width), ","));
  return text + "]";
}

/// Such as "sky 61%, road 39%".
std::string shares_of(const Mask& mask) {
  std::map<int32_t, double> shares;
  for (const auto& [label, count] : mask.runs)
    shares[label] += 100.0 * count / static_cast<double>(mask.height * mask.width);
  std::vector<std::string> parts;
  for (const auto& [label, share] : shares) {
    if (label >= 0) parts.push_back(fmt::format("{} {:.3g}%", mask.classes.at(label), share));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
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

bool names_folder_of_drawings(const std::filesystem::path& path) {
  std::error_code ignored;
  return !path.has_filename() || is_directory(path, ignored);
}

}  // namespace

std::vector<int32_t> Mask::pixels() const {
  std::vector<int32_t> all;
  all.reserve(height * width);
  for (const auto& [label, count] : runs) all.insert(all.end(), count, label);
  return all;
}

std::string to_text(const PredictedValue& value) {
  if (const auto* mask = std::get_if<Mask>(&value)) return shares_of(*mask);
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
  if (names_folder_of_drawings(path)) return;
  if (!contains(std::array{".jsonl", ".json", ".csv", ".tsv", ".png", ".jpg", ".jpeg"},
                lowercase(path.extension().string())))
    fail(
        "{}: predictions are written as .jsonl, .json, .csv or .tsv, or drawn into a .png, a .jpg "
        "or a folder",
        path.string());
  const AtomicFile trial(path);
}

void write_predictions(const std::filesystem::path& path, const std::vector<Prediction>& rows) {
  check_predictions_path(path);
  if (names_folder_of_drawings(path) || data::is_image_name(path))
    return write_drawings(path, rows);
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
