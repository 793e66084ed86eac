// Finding the images, and decoding a batch of them on several threads.
#include "data/image_folder.hpp"

#include <algorithm>
#include <atomic>
#include <future>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/image_input.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::data {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestFolder = 32;

/// What systems and programs leave in folders.
bool is_hidden(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir";
}

class Listing {
 public:
  explicit Listing(const fs::path& root) {
    for (const fs::directory_entry& entry : entries_of(root)) {
      const size_t before = files.size(), others = other_formats;
      if (!entry.is_directory()) {
        ++strays;
        continue;
      }
      add_all(entry.path(), 1);
      const std::string name = composed(entry.path().filename().string());
      if (files.size() == before && other_formats > others)
        fail("the images in \"{}\" are neither JPEG nor PNG: convert them", name);
      if (files.size() == before) continue;
      if (!is_utf8(name)) fail("the name of the class \"{}\" is not UTF-8", name);
      if (lowercase(name).find("train") != std::string::npos &&
          std::ranges::none_of(
              files, [&](const fs::path& file) { return file.parent_path() == entry.path(); }))
        fail("\"{}\" seems to hold the classes: give {} as the data", name, entry.path().string());
      folders.resize(files.size(), std::ranges::find(classes, name) - classes.begin());
      if (folders.back() == classes.size()) classes.push_back(name);
    }
    if (files.empty())
      fail("it needs a subfolder of JPEG or PNG images for each class, but has none");
  }

  std::vector<std::string> classes;
  std::vector<fs::path> files;
  std::vector<size_t> folders;  // For each file, its place in `classes`.
  size_t strays = 0, other_formats = 0;

 private:
  static std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
    std::vector<fs::directory_entry> entries;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (!is_hidden(entry.path())) entries.push_back(entry);
    }
    std::sort(entries.begin(), entries.end());
    return entries;
  }

  void add_all(const fs::path& folder, int depth) {
    if (depth > kDeepestFolder)
      fail("folders nest more than {} deep at {}", kDeepestFolder, folder.string());
    for (const fs::directory_entry& entry : entries_of(folder)) {
      const std::string extension = lowercase(entry.path().extension().string());
      if (entry.is_directory()) {
        add_all(entry.path(), depth + 1);
      } else if (contains(std::array{".jpg", ".jpeg", ".jpe", ".jfif", ".png"}, extension)) {
        files.push_back(entry.path());
      } else {
        ++(contains(std::array{".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".avif"},
                    extension)
               ? other_formats
               : strays);
      }
    }
  }
};

/// The step has the pool meanwhile, so this has threads of its own.
template <class Work>
void on_own_threads(size_t tasks, const Work& work) {
  std::atomic<size_t> next = 0;
  const auto take_tasks = [&] {
    for (size_t task = next++; task < tasks; task = next++) work(task);
  };
  std::vector<std::future<void>> helpers(std::min<size_t>(get_threads(), tasks) - 1);
  for (auto& helper : helpers)
    helper = std::async(std::launch::async | std::launch::deferred, take_tasks);
  take_tasks();
  for (auto& helper : helpers) helper.get();
}

}  // namespace

Samples open_image_folder(const Dataset& dataset, const Wanted& wanted) try {
  const auto listing = std::make_shared<const Listing>(dataset.path);
  Samples samples{
      .count = std::ssize(listing->files), .is_slow = true, .conventions = wanted.conventions};
  std::vector<int64_t> numbers;
  if (!wanted.labels.empty()) {
    const auto& classes = samples.conventions.classes = classes_for(listing->classes, wanted);
    if (classes.size() < 2 && wanted.is_training)
      fail("it has only one class, \"{}\": each class needs a subfolder of its own", classes[0]);
    for (const std::string& name : listing->classes)
      numbers.push_back(std::ranges::find(classes, name) - classes.begin());
  }
  if (wanted.inputs.empty()) return samples;
  if (wanted.inputs.size() > 1 || wanted.labels.size() > 1)
    fail("images give one input and one label, but these are needed: {}",
         quoted_list(wanted.keys()));
  const ImageInput input(wanted.inputs[0], dataset, samples.conventions);
  samples.summary =
      fmt::format("{} images in {} classes ({}), read as {}", samples.count,
                  listing->classes.size(), quoted_list(listing->classes), input.summary());
  if (const size_t skipped = listing->strays + listing->other_formats; skipped > 0) {
    samples.summary += fmt::format(". Other files that are skipped: {}, of them images: {}",
                                   skipped, listing->other_formats);
  }
  samples.gather = [=, keys = wanted.keys()](std::span<const int64_t> rows,
                                             std::optional<uint64_t> key) {
    Tensors batch{{keys[0], input.new_batch(std::ssize(rows))}};
    const Tensor images = batch[keys[0]];
    on_own_threads(rows.size(), [&](size_t i) {
      const fs::path& path = listing->files[rows[i]];
      within(path.string(), [&] {
        input.decode_into(images, static_cast<int64_t>(i), MappedFile(path).bytes(),
                          key ? std::optional(random_bits(~*key, rows[i])) : key);
      });
    });
    if (keys.size() == 1) return batch;
    std::vector<int64_t> labels;
    for (const int64_t row : rows) labels.push_back(numbers[listing->folders[row]]);
    batch[keys[1]] = Tensor::from({std::ssize(rows)}, labels);
    return batch;
  };
  return samples;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace onnxgrad::data
