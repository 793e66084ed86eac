// Finding the images, and decoding a batch of them on several threads.
#include "data/images/image_folder.hpp"

#include <algorithm>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/files.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/classes.hpp"
#include "data/images/image.hpp"
#include "data/images/image_input.hpp"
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
        fail("the images in \"{}\" are not JPEG, PNG, WebP, TIFF or BMP: convert them", name);
      if (files.size() == before) continue;
      if (!is_utf8(name)) fail("the name of the class \"{}\" is not UTF-8", name);
      if (lowercase(name).find("train") != std::string::npos &&
          std::ranges::none_of(
              files, [&](const fs::path& file) { return file.parent_path() == entry.path(); }))
        fail("\"{}\" seems to hold the classes: give {} as the data", name, entry.path().string());
      folders.resize(files.size(), std::ranges::find(classes, name) - classes.begin());
      if (folders.back() == classes.size()) classes.push_back(name);
    }
    if (files.empty()) fail("it needs a subfolder of images for each class, but has none");
  }

  std::vector<std::string> classes;
  std::vector<fs::path> files;
  std::vector<size_t> folders;           // For each file, its index in `classes`.
  size_t strays = 0, other_formats = 0;  // Skipped files: non-images, and unsupported images.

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
      } else if (contains(std::array{".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif",
                                     ".tiff", ".bmp"},
                          extension)) {
        files.push_back(entry.path());
      } else {
        ++(contains(std::array{".gif", ".heic", ".avif"}, extension) ? other_formats : strays);
      }
    }
  }
};

/// Decodes each image once, so that damage shows before training starts. Removes the images that
/// fail from the listing, and returns their errors.
std::vector<std::string> remove_damaged(Listing& listing) {
  std::vector<std::string> causes(listing.files.size());
  run_without_pool(static_cast<int64_t>(causes.size()), get_threads(), [&](size_t i) {
    poll_interrupt();
    try {
      decode_image(InputFile(listing.files[i]).read_all(), 1);
    } catch (const Error& error) {
      causes[i] = fmt::format("{}: {}", printable(listing.files[i].string()), error.what());
    }
  });
  const std::vector<fs::path> files = std::exchange(listing.files, {});
  const std::vector<size_t> folders = std::exchange(listing.folders, {});
  std::vector<bool> has_images(listing.classes.size());
  for (size_t i = 0; i < files.size(); ++i) {
    if (!causes[i].empty()) continue;
    listing.files.push_back(files[i]);
    has_images[listing.folders.emplace_back(folders[i])] = true;
  }
  std::erase(causes, "");
  if (causes.size() > std::max(kFewDamaged, files.size() / kImagesPerDamaged) ||
      contains(has_images, false))
    fail("{} of its {} images cannot be read, such as {}", causes.size(), files.size(), causes[0]);
  return causes;
}

/// A CRC of the images' paths relative to `root`, and of their file sizes.
uint32_t checksum_of(const Listing& listing, const fs::path& root) {
  uint32_t crc = 0;
  std::error_code ignored;
  for (const fs::path& file : listing.files) {
    crc = crc_of(
        fmt::format("{} {};", file.lexically_relative(root).string(), file_size(file, ignored)),
        crc);
  }
  return crc;
}

/// Returns `samples` with a `gather` that decodes the images, and with its summary.
Samples with_pixels(Samples samples, const std::shared_ptr<const Listing>& listing,
                    const Dataset& dataset, const Wanted& wanted) {
  const bool is_open = dataset.mean.empty() && dataset.std.empty() &&
                       samples.preprocessing.mean.empty() && samples.preprocessing.std.empty();
  const Samples bare = samples;
  const ImageInput input(wanted.inputs[0], dataset, samples.preprocessing);
  if (is_open && !input.takes_bytes()) {
    samples.rescaled = [=](const std::vector<double>& mean, const std::vector<double>& deviation) {
      Samples changed = bare;
      changed.preprocessing.mean = mean;
      changed.preprocessing.std = deviation;
      return with_pixels(changed, listing, dataset, wanted);
    };
  }
  samples.summary =
      fmt::format("{} images in {} classes ({}), read as {}", samples.count,
                  listing->classes.size(), quoted_list(listing->classes), input.summary());
  if (const size_t skipped = listing->strays + listing->other_formats; skipped > 0) {
    samples.summary += fmt::format(". Other files that are skipped: {}, of them images: {}",
                                   skipped, listing->other_formats);
  }
  samples.gather = [listing, input, array = samples.array, keys = wanted.keys()](
                       std::span<const int64_t> rows, std::optional<uint64_t> key) {
    Tensors batch{{keys[0], input.new_batch(std::ssize(rows))}};
    const Tensor images = batch[keys[0]];
    run_without_pool(static_cast<int64_t>(rows.size()), get_threads(), [&](size_t i) {
      const fs::path& path = listing->files[rows[i]];
      within(path.string(), [&] {
        input.decode_into(images, static_cast<int64_t>(i), InputFile(path).read_all(),
                          key ? std::optional(random_bits(~*key, rows[i])) : key);
      });
    });
    if (keys.size() > 1) batch[keys[1]] = array(keys[1], rows);
    return batch;
  };
  return samples;
}

}  // namespace

Samples open_image_folder(const Dataset& dataset, const Wanted& wanted) try {
  const auto listing = std::make_shared<Listing>(dataset.path);
  Samples samples{.kind = Samples::OfImages,
                  .has_named_labels = !wanted.labels.empty(),
                  .preprocessing = wanted.preprocessing};
  std::vector<int64_t> numbers;  // The label of each subfolder.
  if (!wanted.labels.empty()) {
    const auto& classes = samples.preprocessing.classes = classes_for(listing->classes, wanted);
    if (classes.size() < 2 && wanted.is_training)
      fail("it has only one class, \"{}\": each class needs a subfolder of its own", classes[0]);
    const std::vector<int64_t> labels = labels_of(classes);
    for (const std::string& name : listing->classes)
      numbers.push_back(labels[std::ranges::find(classes, name) - classes.begin()]);
  }
  if (wanted.inputs.empty()) return samples;
  if (wanted.inputs.size() > 1 || wanted.labels.size() > 1)
    fail("images give one input and one label, but these are needed: {}",
         quoted_list(wanted.keys()));
  // Without labels, each result belongs to a file by its position, so none may be left out.
  if (!wanted.labels.empty()) samples.skipped = remove_damaged(*listing);
  samples.count = std::ssize(listing->files);
  samples.array = [listing, numbers, keys = wanted.labels](const std::string& name,
                                                           std::span<const int64_t> rows) {
    if (!contains(keys, name)) return Tensor();
    std::vector<int64_t> labels;
    for (const int64_t row : rows) labels.push_back(numbers[listing->folders[row]]);
    return Tensor::from({std::ssize(rows)}, labels);
  };
  samples.checksum = [listing, root = dataset.path] { return checksum_of(*listing, root); };
  return with_pixels(samples, listing, dataset, wanted);
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace onnxgrad::data
