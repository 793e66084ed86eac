// An image's class is the name of the folder that it lies in, at any depth.
#include "data/images/class_folders.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "data/classes.hpp"
#include "data/images/image_samples.hpp"

namespace onnxgrad::data {
namespace {

/// A class may be called "train", but then its images lie right in its folder.
Part part_with_classes(const std::filesystem::path& root, bool is_for_validation) {
  const std::vector<std::filesystem::path> entries = entries_of(part_of(root, false).folder);
  return std::ranges::any_of(entries, is_image_name) ? Part{root}
                                                     : part_of(root, is_for_validation);
}

}  // namespace

Samples open_class_folders(const Dataset& dataset, const Wanted& wanted) {
  const Part part = part_with_classes(dataset.path, wanted.is_for_validation);
  ImageFiles found{part.folder};
  std::vector<std::string> names;  // For each file.
  for (const std::filesystem::path& entry : entries_of(part.folder)) {
    if (std::error_code ignored; !is_directory(entry, ignored)) {
      ++found.strays;
      continue;
    }
    const size_t others = found.other_formats;
    found.add_all(entry);
    const std::string name = composed(entry.filename().string());
    if (found.files.size() == names.size() && found.other_formats > others)
      fail("the images in \"{}\" are not JPEG, PNG, WebP, TIFF or BMP: convert them", name);
    if (found.files.size() == names.size()) continue;
    if (!is_utf8(name)) fail("the name of the class \"{}\" is not UTF-8", name);
    if (lowercase(name).find("train") != std::string::npos &&
        std::ranges::none_of(entries_of(entry), is_image_name))
      fail("\"{}\" seems to hold the classes: give {} as the data", name, entry.string());
    names.resize(found.files.size(), name);
  }
  if (names.empty()) fail("it needs a subfolder of images for each class, but has none");
  const NamedLabels named = label_by_name(
      names, wanted, [&](int64_t file) { return found.files[file].parent_path().string(); });
  if (named.classes.size() < 2 && wanted.is_training)
    fail("it has only one class, \"{}\": each class needs a subfolder of its own",
         named.classes[0]);
  Samples samples{.has_validation_part = part.has_validation,
                  .has_named_labels = true,
                  .preprocessing = wanted.preprocessing};
  samples.preprocessing.classes = named.classes;
  if (!wanted.inputs.empty()) found.check();
  std::map<int64_t, bool> has_images;
  for (size_t i = 0; i < found.sizes.size(); ++i)
    has_images[named.positions[i]] |= found.sizes[i].height > 0;
  std::vector<std::string> present;
  for (const auto& [position, has_any] : has_images) {
    if (!has_any)
      fail("{} of its {} images cannot be read, such as {}", found.damaged.size(), names.size(),
           found.damaged[0]);
    present.push_back(named.classes[position]);
  }
  return samples_of_images(
      samples, found,
      {.table = named.labels(),
       .summary = fmt::format(" in {} classes ({})", present.size(), quoted_list(present))},
      dataset, wanted);
}

}  // namespace onnxgrad::data
