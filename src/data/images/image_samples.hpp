// Image files as samples: a batch of them is decoded on several threads, with its labels.
#pragma once

#include "data/images/image_files.hpp"
#include "data/images/image_input.hpp"

namespace onnxgrad::data {

/// The labels of each file. They are rows of `table`, or else they move with the image.
struct ImageLabels {
  Tensor table{};
  std::function<Tensor(int64_t samples, ImageSize input)> new_batch{};
  /// Is called on any thread.
  std::function<void(const Tensor& batch, int64_t sample, size_t file, const Placement&)> write{};
  uint32_t checksum = 0;
  std::string summary{};  // Such as " in 3 classes".
  bool wants_jitter = false;
};

/// What `samples_of_images` takes.
struct LabelledImages {
  ImageFiles images;
  ImageLabels labels{};
  Samples samples{};  // With the classes.
};

class ImageSamples {
 public:
  ImageSamples(ImageFiles files, ImageLabels labels, ImageInput input, const Wanted& wanted);

  int64_t size() const { return std::ssize(files_of_rows_); }
  const std::filesystem::path& file(int64_t row) const { return files_.files[files_of_rows_[row]]; }
  /// Without augmentation. The row must have been checked or gathered.
  Placement placement(int64_t row) const {
    return input_.place(sizes_[files_of_rows_[row]], std::nullopt);
  }
  Tensors gather(std::span<const int64_t> rows, std::optional<uint64_t> key) const;
  /// The labels that move with an image, as a batch of one, at the size of the image itself.
  Tensor whole_labels(int64_t row) const;
  /// Undefined unless the labels are a table.
  Tensor labels(const std::string& name, std::span<const int64_t> rows) const;
  /// Of the images' paths and file sizes, and of the labels that the paths do not give.
  uint32_t checksum() const;

 private:
  ImageFiles files_;
  ImageLabels labels_;
  ImageInput input_;
  std::vector<ValueInfo> inputs_;
  std::vector<std::string> label_keys_;
  std::vector<size_t> files_of_rows_;
  mutable std::vector<ImageSize> sizes_;  // Each is written once, when its file is first decoded.
};

/// The input that takes images: the only one, but for DETR's pixel_mask. It may be null.
const ValueInfo* image_input_of(const std::vector<ValueInfo>& inputs);
/// Completes `samples`, which has the preprocessing so far. Files that were found damaged are left
/// out.
Samples samples_of_images(Samples samples, const ImageFiles& files, const ImageLabels& labels,
                          const Dataset& dataset, const Wanted& wanted);
/// One image, or all of a folder, without labels. Of a data set of masks, only its images.
ImageFiles unlabelled_images(const std::filesystem::path& path);

}  // namespace onnxgrad::data
