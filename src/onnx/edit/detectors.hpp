// Recognises an object detector by the form of its outputs.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

struct Detector {
  enum Kind : uint8_t {
    /// As YOLOv8 and YOLO11: one output [batch, 4 + classes, anchors], with each anchor's centre
    /// and
    /// size in pixels, and then a sigmoid for each class.
    Grid,
    /// As DETR: "logits" [batch, queries, classes + 1], whose last class is "no object", and
    /// "pred_boxes" [batch, queries, 4], with centre and size as fractions of the image.
    Queries,
  } kind;
  std::string boxes, logits;  // For Grid, the output, and the tensor that its sigmoid reads.
};

std::optional<Detector> detector_of(const GraphProto& graph);

}  // namespace onnxgrad::onnx
