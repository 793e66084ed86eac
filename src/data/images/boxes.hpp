// Reads a detection data set: YOLO's text files with any data.yaml, or a COCO JSON file.
#pragma once

#include "data/images/image_samples.hpp"

namespace onnxgrad::data {

/// A batch's labels are float32 [batch, boxes, 6], with rows like this. Edges are fractions of the
/// input's sides. Rows that only fill up have the class -1.
struct LabelBox {
  float label, left, top, right, bottom;
  float is_crowd;  // COCO's mark for a region of many objects, which is neither right nor wrong.
};
constexpr int64_t kLabelBoxWidth = sizeof(LabelBox) / sizeof(float);

/// A data set as its files have it, with edges as fractions of each image's sides.
struct Annotations {
  ImageFiles images;
  std::vector<std::vector<LabelBox>> boxes{};  // For each image.
  std::vector<std::string> names{};            // Empty if the classes only have numbers.
  std::vector<ImageSize> declared_sizes{};     // Empty unless the edges were given in pixels.
  bool has_validation = false;
};

/// Each gives nothing unless the data is in its format.
std::optional<Annotations> read_yolo(const std::filesystem::path& path, bool is_for_validation);
std::optional<Annotations> read_coco(const std::filesystem::path& path, bool is_for_validation);

/// Nothing unless the data has boxes. `wanted.outputs` is the number of the model's classes.
std::optional<LabelledImages> open_boxes(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
