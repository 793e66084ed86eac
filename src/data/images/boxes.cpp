// From either format's annotations to the labels of a batch.
#include "data/images/boxes.hpp"

#include <algorithm>
#include <cmath>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "data/classes.hpp"

namespace onnxgrad::data {
namespace {

/// A box that augmentation leaves less of is no longer an object to find.
constexpr float kLeastVisible = 0.25;

void write_boxes(const std::vector<LabelBox>& boxes, const Placement& placement,
                 std::span<LabelBox> rows) {
  std::ranges::fill(rows, LabelBox{-1, 0, 0, 0, 0, 0});
  auto row = rows.begin();
  const auto area = [](const LabelBox& box) {
    return (box.right - box.left) * (box.bottom - box.top);
  };
  for (LabelBox box : boxes) {
    std::tie(box.left, box.right) =
        std::minmax<float>({static_cast<float>(placement.to_input_x(box.left)),
                            static_cast<float>(placement.to_input_x(box.right))});
    for (float* edge : {&box.top, &box.bottom})
      *edge = static_cast<float>(placement.to_input_y(*edge));
    const float whole = area(box);
    for (float* edge : {&box.left, &box.top, &box.right, &box.bottom})
      *edge = std::clamp(*edge, 0.0F, 1.0F);
    if (area(box) > kLeastVisible * whole) *row++ = box;
  }
}

void check_declared_sizes(const Annotations& found) {
  for (size_t i = 0; i < std::min(found.declared_sizes.size(), found.images.sizes.size()); ++i) {
    const ImageSize declared = found.declared_sizes[i], real = found.images.sizes[i];
    if (real.height > 0 && !real.is_shaped_like(declared)) {
      fail("{} is {} by {} when turned upright, but its boxes are for {} by {}",
           found.images.files[i].string(), real.height, real.width, declared.height,
           declared.width);
    }
  }
}

}  // namespace

std::optional<LabelledImages> open_boxes(const Dataset& dataset, const Wanted& wanted) {
  std::optional<Annotations> found = read_yolo(dataset.path, wanted.is_for_validation);
  if (!found) found = read_coco(dataset.path, wanted.is_for_validation);
  if (!found) return std::nullopt;
  int64_t classes = 0, total = 0, most = 1, empty = 0;
  for (const std::vector<LabelBox>& own : found->boxes) {
    for (const LabelBox& box : own)
      classes = std::max<int64_t>(classes, std::llround(box.label) + 1);
    total += std::ssize(own);
    most = std::max(most, std::ssize(own));
    empty += own.empty() ? 1 : 0;
  }
  if (total == 0) fail("none of its {} images has a box", found->images.files.size());
  const ClassPositions chosen = classes_by_position(found->names, classes, "detection", wanted);
  uint32_t checksum = 0;
  for (size_t i = 0; i < found->boxes.size(); ++i) {
    for (LabelBox& box : found->boxes[i]) {
      const auto own = static_cast<size_t>(box.label);
      if (chosen.positions[own] < 0) {
        fail("{} has a box of the class \"{}\", which is not one of the model's: {}",
             found->images.files[i].string(),
             own < found->names.size() ? found->names[own] : std::to_string(own),
             quoted_list(chosen.classes));
      }
      box.label = static_cast<float>(chosen.positions[own]);
      checksum = crc_of({reinterpret_cast<const char*>(&box), sizeof(box)}, checksum);
    }
  }
  if (!wanted.inputs.empty()) found->images.check();
  check_declared_sizes(*found);

  LabelledImages data{
      found->images,
      {.checksum = checksum},
      {.has_validation_part = found->has_validation, .preprocessing = wanted.preprocessing}};
  data.samples.preprocessing.classes = chosen.classes;
  data.labels.new_batch = [most](int64_t samples, ImageSize /*input*/) {
    return Tensor(DType::Float32, {samples, most, kLabelBoxWidth});
  };
  data.labels.write = [most, boxes = std::move(found->boxes)](const Tensor& batch, int64_t sample,
                                                              size_t file,
                                                              const Placement& placement) {
    write_boxes(boxes[file], placement, std::span(batch.data<LabelBox>() + sample * most, most));
  };
  data.labels.summary = fmt::format("{} with {} boxes of {} classes ({})",
                                    empty > 0 ? fmt::format(" ({} of them empty)", empty) : "",
                                    total, chosen.classes.size(), quoted_list(chosen.classes));
  return data;
}

}  // namespace onnxgrad::data
