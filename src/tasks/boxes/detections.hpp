// From a detector's candidates to its detections, and their average precision as COCO defines it.
#pragma once

#include "tasks/boxes/geometry.hpp"
#include "tasks/findings.hpp"

namespace onnxgrad::boxes {

struct Detection {
  Edges edges;
  float score;
  int32_t label;
};

/// `candidates` is [6, count]: the edges, the best score, and its class. Returns those of at least
/// `threshold`, the best first. With `suppresses`, one that overlaps a better one of its class is
/// dropped (non-maximum suppression).
std::vector<Detection> detections_among(std::span<const float> candidates, double threshold,
                                        bool suppresses);
/// Matches one image's detections with its labels, at each of COCO's thresholds of IoU.
void match_detections(const std::vector<Detection>& detections,
                      std::span<const data::LabelBox> labels, Findings& findings);
/// Adds "map50" and "map", as means over the classes that have a box.
void measure_precision(Findings& findings, Metrics& metrics);

}  // namespace onnxgrad::boxes
