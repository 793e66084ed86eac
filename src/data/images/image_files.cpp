// Folders are found whatever their case, since data sets come from systems that ignore it.
#include "data/images/image_files.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/tables/csv.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::data {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestFolder = 32;
// Up to kFewDamaged damaged images are skipped, or one in kImagesPerDamaged if that is more.
constexpr size_t kFewDamaged = 2, kImagesPerDamaged = 20;

/// Dot files, and the metadata folders that systems and programs leave behind.
bool is_hidden(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir";
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return is_directory(path, ignored);
}

/// Also takes COCO's train2017 for train.
fs::path folder_named(const fs::path& parent, const std::vector<std::string>& names) {
  const std::vector<fs::path> entries = entries_of(parent);
  for (const std::string& name : names) {
    for (const fs::path& entry : entries) {
      const std::string own = lowercase(entry.filename().string());
      if ((own == name || (own.size() == name.size() + 4 && own.starts_with(name + "20"))) &&
          is_folder(entry))
        return entry;
    }
  }
  return {};
}

}  // namespace

bool is_image_name(const fs::path& path) {
  return contains(
      std::array{".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"},
      lowercase(path.extension().string()));
}

std::vector<fs::path> entries_of(const fs::path& folder) try {
  std::vector<fs::path> entries;
  const fs::path opened = folder.empty() ? "." : folder;
  if (!is_folder(opened)) return entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(opened)) {
    if (!is_hidden(entry.path())) entries.push_back(folder / entry.path().filename());
  }
  std::ranges::sort(entries);
  return entries;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

fs::path entry_named(const fs::path& folder, const std::vector<std::string>& names) {
  const std::vector<fs::path> entries = entries_of(folder);
  for (const std::string& name : names) {
    for (const fs::path& entry : entries) {
      if (lowercase(entry.filename().string()) == name) return entry;
    }
  }
  return {};
}

void ImageFiles::add_all(const fs::path& path, int depth) {
  if (depth > kDeepestFolder)
    fail("folders nest more than {} deep at {}", kDeepestFolder, path.string());
  if (is_folder(path)) {
    for (const fs::path& entry : entries_of(path)) add_all(entry, depth + 1);
  } else if (is_image_name(path)) {
    files.push_back(path);
  } else {
    ++(contains(std::array{".gif", ".heic", ".avif"}, lowercase(path.extension().string()))
           ? other_formats
           : strays);
  }
}

void ImageFiles::check() {
  sizes.assign(files.size(), {});
  damaged.assign(files.size(), "");
  run_without_pool(std::ssize(files), get_threads(), [&](size_t i) {
    poll_interrupt();
    try {
      sizes[i] = read_image(files[i], 1).whole;
    } catch (const Error& error) {
      damaged[i] = error.what();
    }
  });
  std::erase(damaged, "");
  if (damaged.size() > std::max(kFewDamaged, files.size() / kImagesPerDamaged) ||
      damaged.size() == files.size())
    fail("{} of its {} images cannot be read, such as {}", damaged.size(), files.size(),
         damaged.at(0));
}

ImageSize ImageFiles::usual_size() const {
  const size_t count = std::min<size_t>(files.size(), 33);
  std::vector<int64_t> heights, widths;
  for (size_t i = 0; i < count; ++i) {
    const size_t index = i * files.size() / count;
    const ImageSize size = sizes.empty() ? read_image(files[index], 1).whole : sizes[index];
    heights.push_back(std::max<int64_t>(size.height, 1));
    widths.push_back(std::max<int64_t>(size.width, 1));
  }
  std::ranges::sort(heights);
  std::ranges::sort(widths);
  return {heights[count / 2], widths[count / 2]};
}

const std::vector<std::string>& part_names(bool is_for_validation) {
  static const std::vector<std::string> training{"train", "training"},
      validation{"val", "valid", "validation", "test", "testing"};
  return is_for_validation ? validation : training;
}

Part part_of(const fs::path& folder, bool is_for_validation) {
  const fs::path training = folder_named(folder, part_names(false));
  fs::path validation = folder_named(folder, part_names(true));
  if (training.empty()) return {folder};
  // A competition's test/ has images, but no folders of classes or of labels.
  const bool is_test = lowercase(validation.filename().string()).starts_with("test");
  const auto has_folders = [](const fs::path& part) {
    return std::ranges::any_of(entries_of(part), is_folder);
  };
  if (is_test && !has_folders(validation)) validation.clear();
  return {is_for_validation && !validation.empty() ? validation : training, !validation.empty()};
}

Part images_of(const fs::path& root, bool is_for_validation) {
  const fs::path outer = folder_named(root, {"images"});
  Part part = part_of(outer.empty() ? root : outer, is_for_validation);
  if (const fs::path inner = folder_named(part.folder, {"images"}); !inner.empty())
    part.folder = inner;
  return part;
}

fs::path beside_images(const fs::path& path, const std::vector<std::string>& names) {
  const fs::path whole = fs::absolute(path).lexically_normal();
  for (fs::path images = whole; images.has_relative_path(); images = images.parent_path()) {
    if (lowercase(images.filename().string()) != "images") continue;
    const fs::path other = folder_named(images.parent_path(), names);
    return other.empty() ? other : (other / whole.lexically_relative(images)).lexically_normal();
  }
  return {};
}

std::vector<std::string> lines_of(const fs::path& file) {
  return within(file.string(), [&] {
    const std::string bytes = InputFile(file).read_all();
    std::string storage;
    std::vector<std::string> lines;
    for (std::string_view text = decoded_text(bytes, storage); !text.empty();) {
      const size_t end = std::min(text.find_first_of("\r\n"), text.size());
      lines.emplace_back(trimmed(text.substr(0, end)));
      text.remove_prefix(
          std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
    }
    while (!lines.empty() && lines.back().empty()) lines.pop_back();
    return lines;
  });
}

std::vector<std::string> listed_class_names(const std::vector<fs::path>& folders) {
  for (const fs::path& folder : folders) {
    const fs::path file = entry_named(folder, {"classes.txt", "obj.names"});
    if (file.empty()) continue;
    std::vector<std::string> names = lines_of(file);
    std::erase(names, "");
    return names;
  }
  return {};
}

}  // namespace onnxgrad::data
