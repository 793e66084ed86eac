// YOLO's format: each image has a text file under labels/, with a line for each box: its class, and
// then its centre and size as fractions of the image. A data.yaml may name the classes and parts.
#include <yaml.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/images/boxes.hpp"
#include "data/tables/csv.hpp"

namespace onnxgrad::data {
namespace {

namespace fs = std::filesystem;

constexpr double kMostBoxClasses = 1 << 16;

/// For each key at the top: its one text, those of its list, or those of its map from 0, 1, 2.
using YamlLists = std::map<std::string, std::vector<std::string>>;

YamlLists read_yaml(const fs::path& file) {
  const std::string bytes = InputFile(file).read_all();
  std::string storage;
  const std::string_view text = decoded_text(bytes, storage);
  yaml_parser_t parser;
  yaml_document_t document;
  if (yaml_parser_initialize(&parser) == 0) throw std::bad_alloc();
  const std::unique_ptr<yaml_parser_t, void (*)(yaml_parser_t*)> parser_owner(&parser,
                                                                              yaml_parser_delete);
  yaml_parser_set_input_string(&parser, reinterpret_cast<const uint8_t*>(text.data()), text.size());
  if (yaml_parser_load(&parser, &document) == 0)
    fail("line {}: {}", parser.problem_mark.line + 1,
         parser.problem != nullptr ? parser.problem : "it is no YAML");
  const std::unique_ptr<yaml_document_t, void (*)(yaml_document_t*)> owner(&document,
                                                                           yaml_document_delete);
  const auto node = [&](int index) { return yaml_document_get_node(&document, index); };
  const auto scalar = [&](int index) {
    const yaml_node_t* own = node(index);
    return own->type == YAML_SCALAR_NODE
               ? std::string(reinterpret_cast<const char*>(own->data.scalar.value),
                             own->data.scalar.length)
               : "";
  };
  const auto pairs = [](const yaml_node_t* own) {
    return own != nullptr && own->type == YAML_MAPPING_NODE
               ? std::span(own->data.mapping.pairs.start, own->data.mapping.pairs.top)
               : std::span<yaml_node_pair_t>();
  };
  YamlLists lists;
  for (const auto& [key, value] : pairs(yaml_document_get_root_node(&document))) {
    if (!contains(std::array{"path", "train", "val", "valid", "names", "kpt_shape"}, scalar(key)))
      continue;
    std::vector<std::string>& list = lists[scalar(key)] = {};
    if (!scalar(value).empty()) list.push_back(scalar(value));
    if (const yaml_node_t* own = node(value); own->type == YAML_SEQUENCE_NODE) {
      for (const int item : std::span(own->data.sequence.items.start, own->data.sequence.items.top))
        list.push_back(scalar(item));
    }
    std::map<std::string, std::string> numbered;
    for (const auto& [number, name] : pairs(node(value))) numbered[scalar(number)] = scalar(name);
    for (size_t i = 0; i < numbered.size(); ++i) {
      if (!numbered.contains(std::to_string(i)))
        fail("\"{}\" must count from 0 without a gap, but lacks {}", scalar(key), i);
      list.push_back(numbered.at(std::to_string(i)));
    }
  }
  return lists;
}

/// The path that a data.yaml means. Such files are often written on another machine, or for another
/// working folder, so leading folders are dropped until what is left is found beside the file.
fs::path located(const fs::path& folder, const std::string& base, std::string given) {
  std::ranges::replace(given, '\\', '/');
  std::error_code ignored;
  const fs::path path = given;
  if (path.is_relative() && exists(folder / path, ignored)) return folder / path;
  if (exists(folder / base / path, ignored)) return folder / base / path;
  for (auto first = path.begin(); first != path.end(); ++first) {
    fs::path rest = folder;
    for (auto part = first; part != path.end(); ++part) rest /= part->relative_path();
    if (std::distance(first, path.end()) >=
            std::min<int64_t>(std::distance(path.begin(), path.end()), 2) &&
        exists(rest, ignored))
      return rest;
  }
  fail("there is no {}", (folder / base / path).string());
}

LabelBox box_in_line(const std::string& line, size_t classes, bool has_keypoints) {
  std::vector<double> numbers;
  std::istringstream words(line);
  // Commas either part the numbers, or are decimal marks.
  const bool has_decimal_commas =
      line.find('.') == std::string::npos && line.find_first_of(" \t") != std::string::npos;
  for (std::string word; words >> word;) {
    while (!word.empty()) {
      const std::string cell = has_decimal_commas ? std::exchange(word, "") : take_until(word, ',');
      const std::optional<double> number = number_in_cell(cell, has_decimal_commas ? ',' : '.');
      if (!number) fail("\"{}\" is not a number", cell.substr(0, 80));
      numbers.push_back(*number);
    }
  }
  if (has_keypoints && numbers.size() > 5) numbers.resize(5);
  // A sixth number is a score. More are the corners of a polygon.
  if (numbers.size() < 5 || (numbers.size() > 6 && numbers.size() % 2 == 0))
    fail(
        "it has {} numbers, but a box has 5: its class, its centre's x and y, its width and its "
        "height",
        numbers.size());
  const double label = numbers[0];
  if (label < 0 || label != std::floor(label) ||
      label >= (classes > 0 ? static_cast<double>(classes) : kMostBoxClasses))
    fail("the class is {}, but must be a whole number from 0{}", label,
         classes > 0 ? fmt::format(" to {}, as {} are named", classes - 1, classes) : "");
  if (const auto [least, most] = std::ranges::minmax(std::span(numbers).subspan(1));
      least < -0.05 || most > 1.05)
    fail("{} is not a fraction of the image's side, from 0 to 1", least < -0.05 ? least : most);
  std::array<double, 4> edges{1, 1, 0, 0};
  for (size_t i = 1; i < (numbers.size() > 6 ? numbers.size() : 3); ++i) {
    const double half = numbers.size() > 6 ? 0 : numbers[i + 2] / 2;
    edges[(i - 1) % 2] = std::min(edges[(i - 1) % 2], numbers[i] - half);
    edges[(i - 1) % 2 + 2] = std::max(edges[(i - 1) % 2 + 2], numbers[i] + half);
  }
  const auto edge = [&](int index) {
    return static_cast<float>(std::clamp(edges[index], 0.0, 1.0));
  };
  return {static_cast<float>(label), edge(0), edge(1), edge(2), edge(3), 0};
}

void add_listed_images(const fs::path& yaml, const YamlLists& lists, bool is_for_validation,
                       Annotations& found) {
  const auto list = [&](const char* key) {
    return lists.contains(key) ? lists.at(key) : std::vector<std::string>();
  };
  const std::vector<std::string> training = list("train"),
                                 validation = list(lists.contains("val") ? "val" : "valid");
  found.has_validation = !validation.empty() && validation != training;
  for (const std::string& entry :
       (is_for_validation && !validation.empty()) || training.empty() ? validation : training) {
    const fs::path path =
        located(yaml.parent_path(), list("path").empty() ? "" : list("path")[0], entry);
    if (lowercase(path.extension().string()) != ".txt") {
      found.images.add_all(path);
      continue;
    }
    for (const std::string& line : lines_of(path)) {
      if (!line.empty()) found.images.files.push_back(located(path.parent_path(), "", line));
    }
  }
}

}  // namespace

std::optional<Annotations> read_yolo(const fs::path& path, bool is_for_validation) {
  const auto is_yaml = [](const fs::path& file) {
    return contains(std::array{".yaml", ".yml"}, lowercase(file.extension().string()));
  };
  const fs::path yaml =
      is_yaml(path) ? path
                    : entry_named(path, {"data.yaml", "data.yml", "dataset.yaml", "dataset.yml"});
  const fs::path root = is_yaml(path) ? path.parent_path() : path;
  Annotations found{{root}};
  bool has_keypoints = false;
  if (!yaml.empty()) {
    const auto read = [&] {
      YamlLists lists = read_yaml(yaml);
      found.names = lists["names"];
      has_keypoints = lists.contains("kpt_shape");
      add_listed_images(yaml, lists, is_for_validation, found);
    };
    yaml == path ? read() : within(yaml.filename().string(), read);
  }
  if (found.images.files.empty()) {
    const Part part = images_of(root.empty() ? "." : root, is_for_validation);
    if (std::error_code ignored; !is_directory(part.folder, ignored)) return std::nullopt;
    found.images.add_all(part.folder);
    found.has_validation = part.has_validation;
  }
  std::map<fs::path, fs::path> label_folders;  // By the folder of the images. It may be the same.
  bool has_files = false;
  for (const fs::path& image : found.images.files) {
    const auto [entry, is_new] = label_folders.try_emplace(image.parent_path());
    if (is_new) entry->second = beside_images(entry->first, {"labels"});
    if (entry->second.empty()) entry->second = entry->first;
    if (label_folders.size() == 1 && is_new && found.names.empty())
      found.names = listed_class_names({root, entry->second, entry->second.parent_path()});
    const fs::path file = (entry->second / image.filename()).replace_extension(".txt");
    std::vector<LabelBox>& boxes = found.boxes.emplace_back();
    // An image without a file shows nothing.
    if (std::error_code ignored; !exists(file, ignored)) continue;
    has_files = true;
    for (int64_t number = 1; const std::string& line : lines_of(file)) {
      const std::string place = fmt::format("{}, line {}", file.string(), number++);
      if (!line.empty() && line[0] != '#')
        boxes.push_back(
            within(place, [&] { return box_in_line(line, found.names.size(), has_keypoints); }));
    }
  }
  if (!has_files && !yaml.empty())
    fail("none of its {} images has a .txt file of its name under labels/",
         found.images.files.size());
  return has_files ? std::optional(found) : std::nullopt;
}

}  // namespace onnxgrad::data
