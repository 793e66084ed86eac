// Finds image files, and the parts and folders that a data set of them is laid out in.
#pragma once

#include <functional>
#include <optional>

#include "data/images/image.hpp"

namespace onnxgrad::data {

/// Whether it has the extension of a format that can be decoded.
bool is_image_name(const std::filesystem::path& path);
/// Sorted, and without hidden ones. It is empty for what is no folder.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
/// The entry that has the first of `names` to be found, in any case. Empty if there is none.
std::filesystem::path entry_named(const std::filesystem::path& folder,
                                  const std::vector<std::string>& names);

struct ImageFiles {
  /// Adds one image, or all in a folder at any depth.
  void add_all(const std::filesystem::path& path, int depth = 0);
  /// Decodes each image once, so that damage shows before training starts. A few that fail are
  /// listed in `damaged`, and more are an error.
  void check();
  /// The median of each side, over some of the images.
  ImageSize usual_size() const;

  std::filesystem::path root{};
  std::vector<std::filesystem::path> files{};
  std::vector<ImageSize> sizes{};  // From `check`. A damaged image has a height of 0.
  std::vector<std::string> damaged{};
  size_t strays = 0, other_formats = 0;  // Skipped files: non-images, and unsupported images.
};

inline const std::vector<std::string> kMaskFolders{"masks", "annotations", "labels",
                                                   "segmentations"};

/// The names of the folders for training, or for validation, the likeliest first.
const std::vector<std::string>& part_names(bool is_for_validation);

struct Part {
  std::filesystem::path folder;
  bool has_validation = false;  // The data set has a part for that.
};
/// `folder`'s train/, or its val/ if that is wanted and there. Without a train/, it is `folder`.
Part part_of(const std::filesystem::path& folder, bool is_for_validation);
/// The same for root/train/images, root/images/train, root/images, or a `root` that is one of
/// these.
Part images_of(const std::filesystem::path& root, bool is_for_validation);
/// `path`, with its last folder "images" replaced by the first of `names` that is beside that.
/// Empty if there is none.
std::filesystem::path beside_images(const std::filesystem::path& path,
                                    const std::vector<std::string>& names);
/// The lines of a text file, trimmed, and without the empty ones at its end.
std::vector<std::string> lines_of(const std::filesystem::path& file);
/// The names in the first classes.txt of these folders, if any has one.
std::vector<std::string> listed_class_names(const std::vector<std::filesystem::path>& folders);

}  // namespace onnxgrad::data
