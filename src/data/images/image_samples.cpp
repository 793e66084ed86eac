// A row is a file that is not damaged.
#include "data/images/image_samples.hpp"

#include <algorithm>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/arrays/arrays.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::data {
namespace {

constexpr std::string_view kPixelMask = "pixel_mask";

/// All ones, since no image is padded for such a model.
Tensor pixel_mask(const ValueInfo& info, int64_t samples, ImageSize size) {
  Shape shape{samples, size.height, size.width};
  for (size_t axis = 1; info.shape && axis < std::min(info.shape->size(), shape.size()); ++axis) {
    if (const auto* fixed = std::get_if<int64_t>(&(*info.shape)[axis])) shape[axis] = *fixed;
  }
  return Tensor::scalar(DType::Int64, 1).view(shape, {0, 0, 0}).clone();
}

}  // namespace

ImageSamples::ImageSamples(ImageFiles files, ImageLabels labels, ImageInput input,
                           const Wanted& wanted)
    : files_(std::move(files)),
      labels_(std::move(labels)),
      input_(std::move(input)),
      inputs_(wanted.inputs),
      label_keys_(wanted.labels),
      sizes_(files_.sizes) {
  for (size_t i = 0; i < files_.files.size(); ++i) {
    if (sizes_.empty() || sizes_[i].height > 0) files_of_rows_.push_back(i);
  }
  sizes_.resize(files_.files.size());
}

Tensors ImageSamples::gather(std::span<const int64_t> rows, std::optional<uint64_t> key) const {
  const int64_t count = std::ssize(rows);
  const Tensor images = input_.new_batch(count);
  Tensors batch;
  for (const ValueInfo& info : inputs_)
    batch[info.name] = info.name == kPixelMask ? pixel_mask(info, count, input_.size()) : images;
  Tensor moved;
  for (const std::string& name : label_keys_)
    batch[name] =
        labels_.write ? moved = labels_.new_batch(count, input_.size()) : labels(name, rows);
  run_without_pool(count, get_threads(), [&](int64_t i) {
    const size_t index = files_of_rows_[rows[i]];
    const Placement placement = input_.decode_into(
        images, i, files_.files[index], key ? std::optional(random_bits(~*key, rows[i])) : key);
    if (sizes_[index].height == 0) sizes_[index] = placement.image;
    if (moved.defined()) labels_.write(moved, i, index, placement);
  });
  return batch;
}

Tensor ImageSamples::labels(const std::string& name, std::span<const int64_t> rows) const {
  if (!labels_.table.defined() || !contains(label_keys_, name)) return {};
  std::vector<int64_t> indices;
  for (const int64_t row : rows) indices.push_back(static_cast<int64_t>(files_of_rows_[row]));
  return picked_rows(labels_.table, indices);
}

Tensor ImageSamples::whole_labels(int64_t row) const {
  if (!labels_.write) return {};
  const ImageSize size = sizes_[files_of_rows_[row]];
  Tensor labels = labels_.new_batch(1, size);
  labels_.write(
      labels, 0, files_of_rows_[row],
      {size, size, 0, 0, static_cast<double>(size.height), static_cast<double>(size.width)});
  return labels;
}

uint32_t ImageSamples::checksum() const {
  uint32_t crc = labels_.checksum;
  std::error_code ignored;
  for (int64_t row = 0; row < size(); ++row)
    crc = crc_of(fmt::format("{} {};", file(row).lexically_relative(files_.root).generic_string(),
                             file_size(file(row), ignored)),
                 crc);
  return crc;
}

const ValueInfo* image_input_of(const std::vector<ValueInfo>& inputs) {
  if (inputs.size() == 2 && (inputs[0].name == kPixelMask || inputs[1].name == kPixelMask))
    return &inputs[inputs[0].name == kPixelMask ? 1 : 0];
  return inputs.size() == 1 ? inputs.data() : nullptr;
}

Samples samples_of_images(Samples samples, const ImageFiles& files, const ImageLabels& labels,
                          const Dataset& dataset, const Wanted& wanted) {
  samples.kind = Samples::OfImages;
  if (wanted.inputs.empty()) return samples;
  const ValueInfo* info = image_input_of(wanted.inputs);
  if (info == nullptr || wanted.labels.size() > 1)
    fail("images give one input and one label, but these are needed: {}",
         quoted_list(wanted.keys()));
  const bool is_open = dataset.mean.empty() && dataset.std.empty() &&
                       samples.preprocessing.mean.empty() && samples.preprocessing.std.empty();
  const Samples bare = samples;
  ImageInput input(*info, dataset, samples.preprocessing);
  if (labels.wants_jitter) input.add_jitter();
  if (is_open && !input.takes_bytes()) {
    samples.rescaled = [=](const std::vector<double>& mean, const std::vector<double>& deviation) {
      Samples changed = bare;
      changed.preprocessing.mean = mean;
      changed.preprocessing.std = deviation;
      return samples_of_images(changed, files, labels, dataset, wanted);
    };
  }
  const auto images = samples.images =
      std::make_shared<const ImageSamples>(files, labels, input, wanted);
  samples.count = images->size();
  samples.skipped = files.damaged;
  samples.gather = std::bind_front(&ImageSamples::gather, images);
  samples.array = std::bind_front(&ImageSamples::labels, images);
  samples.checksum = std::bind_front(&ImageSamples::checksum, images);
  samples.name_of = [images](int64_t row) { return images->file(row).string(); };
  samples.summary = fmt::format("{} image{}{}, read as {}", samples.count,
                                samples.count == 1 ? "" : "s", labels.summary, input.summary());
  if (const size_t skipped = files.strays + files.other_formats; skipped > 0)
    samples.summary += fmt::format(". Other files that are skipped: {}, of them images: {}",
                                   skipped, files.other_formats);
  return samples;
}

ImageFiles unlabelled_images(const std::filesystem::path& path) {
  ImageFiles found{path};
  found.add_all(path);
  std::erase_if(found.files, [&](const std::filesystem::path& file) {  // What `predict` has drawn.
    return file != path &&
           (file.string().ends_with(".predicted.jpg") || file.string().ends_with(".mask.png"));
  });
  const auto is_under_images = [&](const std::filesystem::path& file) {
    return std::ranges::any_of(
        file.lexically_relative(path),
        [](const std::filesystem::path& part) { return lowercase(part.string()) == "images"; });
  };
  const auto first = std::ranges::find_if(found.files, is_under_images);
  if (first != found.files.end() && !beside_images(*first, kMaskFolders).empty())
    std::erase_if(found.files, std::not_fn(is_under_images));
  if (found.files.empty()) fail("it has no JPEG, PNG, WebP, TIFF or BMP images");
  return found;
}

}  // namespace onnxgrad::data
