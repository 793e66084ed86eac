// COCO's format: one JSON file lists the images, the categories, and the boxes in pixels.
#include <algorithm>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/text.hpp"
#include "data/images/boxes.hpp"
#include "data/tables/csv.hpp"
#include "data/text/json.hpp"

namespace onnxgrad::data {
namespace {

namespace fs = std::filesystem;

bool is_json_name(const fs::path& file) { return lowercase(file.extension().string()) == ".json"; }

/// The JSON files of a folder and of its annotations/, by the part that their names give. The
/// empty name is for those that give none.
std::map<std::string, std::vector<fs::path>> json_files_in(const fs::path& root) {
  std::map<std::string, std::vector<fs::path>> files;
  std::vector<fs::path> folders{root};
  if (const fs::path own = entry_named(root, {"annotations"}); !own.empty()) folders.push_back(own);
  for (const fs::path& folder : folders) {
    for (const fs::path& file : entries_of(folder)) {
      const std::string name = lowercase(file.stem().string());
      if (!is_json_name(file) || name.starts_with("captions_") ||
          name.starts_with("person_keypoints_"))
        continue;
      const auto says = [&](const char* word) { return name.find(word) != std::string::npos; };
      files[says("train")  ? "train"
            : says("val")  ? "val"
            : says("test") ? "test"
                           : ""]
          .push_back(file);
    }
  }
  return files;
}

/// The file for that part of a folder. Empty if there is none.
fs::path coco_file_in(const fs::path& root, bool is_for_validation, bool& has_validation) {
  auto files = json_files_in(root);
  if (const Part part = part_of(root, is_for_validation); files.empty()) {
    has_validation = part.has_validation;
    files = json_files_in(part.folder);
  }
  const bool has_parts = files.contains("train") && files.contains("val");
  has_validation = has_validation || has_parts;
  for (const char* part : {has_parts && is_for_validation ? "val" : "train", "", "val", "test"}) {
    if (!files.contains(part)) continue;
    const std::vector<fs::path>& own = files.at(part);
    if (own.size() > 1)
      fail("both {} and {} could hold its boxes: give one of them as the data", own[0].string(),
           own[1].string());
    return own[0];
  }
  return {};
}

/// The folder that file names are relative to: the first likely one that has one of `names`.
fs::path coco_images_of(const fs::path& file, const std::vector<fs::path>& names) {
  const std::string stem = file.stem().string(), part = stem.substr(stem.rfind('_') + 1);
  for (const fs::path& base :
       {file.parent_path(), (file.parent_path() / "..").lexically_normal()}) {
    for (const fs::path& folder : {base / part, base / "images" / part, base / part / "images",
                                   base, base / "images", base / "data"}) {
      const auto is_there = [&](const fs::path& name) {
        std::error_code ignored;
        return exists(folder / name, ignored);
      };
      if (std::ranges::any_of(std::span(names).first(std::min<size_t>(names.size(), 8)), is_there))
        return folder;
    }
  }
  fail("its image \"{}\" is not beside it, nor under images/ or {}/", names[0].string(), part);
}

double number_at(const Json& value, const char* what) {
  const std::optional<double> number = value.is_number() ? value.get<double>()
                                       : value.is_string()
                                           ? number_in_cell(value.get<std::string>(), '.')
                                           : std::nullopt;
  if (!number) fail("{} must be a number, but is of type {}", what, value.type_name());
  return *number;
}

std::string id_at(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (value.is_null()) fail("it has no \"{}\"", key);
  return value.is_string()   ? value.get<std::string>()
         : value.is_number() ? fmt::format("{}", value.get<double>())
                             : value.dump();
}

void each_entry(const Json& coco, const char* key, const std::function<void(const Json&)>& visit) {
  const Json& list = member(coco, key);
  if (!list.is_array()) fail("it has no list \"{}\", as COCO's format does", key);
  for (size_t i = 0; i < list.size(); ++i)
    within(fmt::format("{}[{}]", key, i), [&] { visit(list[i]); });
}

void read_coco_file(const fs::path& file, Annotations& found) {
  const std::string bytes = InputFile(file).read_all();
  std::string storage;
  const Json coco = parse_json(decoded_text(bytes, storage));
  std::map<std::string, size_t> images, categories;  // The position for each id.
  std::vector<fs::path>& files = found.images.files;
  each_entry(coco, "images", [&](const Json& image) {
    if (!images.emplace(id_at(image, "id"), files.size()).second)
      fail("an earlier image has its id");
    std::string name = id_at(image, "file_name");
    std::ranges::replace(name, '\\', '/');
    files.emplace_back(name);
    const auto side = [&](const char* key) {
      return member(image, key).is_null()
                 ? 0
                 : std::llround(std::clamp(number_at(member(image, key), key), 0.0, 1e9));
    };
    found.declared_sizes.push_back({side("height"), side("width")});
  });
  if (files.empty()) fail("it lists no images");
  found.images.root = coco_images_of(file, files);
  for (size_t i = 0; i < files.size(); ++i) {
    files[i] = found.images.root / files[i];
    if (ImageSize& size = found.declared_sizes[i]; size.height * size.width == 0)
      size = read_image(files[i], 1).whole;
  }
  // Classes are in the order of their ids, so the order in the file does not matter.
  std::map<std::pair<double, std::string>, std::string> names;
  each_entry(coco, "categories", [&](const Json& category) {
    const std::string id = id_at(category, "id");
    names[{number_in_cell(id, '.').value_or(0), id}] = id_at(category, "name");
  });
  for (const auto& [id, name] : names) {
    const auto same = std::ranges::find(found.names, name);
    categories[id.second] = same - found.names.begin();
    if (same == found.names.end()) found.names.push_back(name);
  }
  found.boxes.resize(files.size());
  std::optional<double> longest;
  each_entry(coco, "annotations", [&](const Json& annotation) {
    const auto position = [&](const std::map<std::string, size_t>& known, const char* key) {
      const auto entry = known.find(id_at(annotation, key));
      if (entry == known.end()) fail("its \"{}\", {}, is not listed", key, id_at(annotation, key));
      return entry->second;
    };
    const size_t image = position(images, "image_id");
    const Json &box = member(annotation, "bbox"), &crowd = member(annotation, "iscrowd");
    if (!box.is_array() || box.size() != 4) fail("its \"bbox\" must be x, y, width and height");
    std::array<float, 4> edges{};
    for (const int axis : {0, 1}) {
      const auto side = static_cast<double>(axis == 0 ? found.declared_sizes[image].width
                                                      : found.declared_sizes[image].height);
      const double start = number_at(box[axis], "an edge"),
                   length = number_at(box[axis + 2], "a side");
      if (length < 0 || start + length < 0 || start + length / 2 > side)
        fail("its \"bbox\", {}, is not x, y, width and height in an image of {} by {}", box.dump(),
             found.declared_sizes[image].height, found.declared_sizes[image].width);
      longest = std::max(longest.value_or(0), length);
      edges[axis] = static_cast<float>(std::max(start / side, 0.0));
      edges[axis + 2] = static_cast<float>(std::min((start + length) / side, 1.0));
    }
    found.boxes[image].push_back(
        {static_cast<float>(position(categories, "category_id")), edges[0], edges[1], edges[2],
         edges[3], (crowd.is_boolean() ? crowd.get<bool>() : crowd == 1) ? 1.0F : 0.0F});
  });
  if (longest.value_or(2) <= 1)
    fail("no box is larger than a pixel: \"bbox\" is in pixels, and no fraction of the image");
}

}  // namespace

std::optional<Annotations> read_coco(const fs::path& path, bool is_for_validation) {
  Annotations found;
  const fs::path file =
      is_json_name(path) ? path : coco_file_in(path, is_for_validation, found.has_validation);
  if (file.empty()) return std::nullopt;
  file == path ? read_coco_file(file, found)
               : within(file.filename().string(), [&] { read_coco_file(file, found); });
  return found;
}

}  // namespace onnxgrad::data
