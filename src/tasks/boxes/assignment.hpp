// Assigns the labelled boxes of each image to a detector's candidates. Both are host calls: a
// search has no form in the graph's primitives, and no gradient.
#pragma once

#include "data/images/image.hpp"
#include "graph/graph.hpp"

namespace onnxgrad::boxes {

// Each takes the candidates' `edges` [batch, 4, candidates] as fractions of the input, their
// `scores` [batch, classes, candidates], and `labels` [batch, boxes, 6]. It returns [batch, 6,
// candidates]: a class or -1, the score to aim for, and the four edges.

/// Task-aligned assignment, for anchors on grids (Feng et al., "TOOD: Task-aligned One-stage Object
/// Detection", 2021). A box goes to those anchors within it that already classify and place it
/// best.
ir::Value assign_to_anchors(ir::Value edges, ir::Value scores, ir::Value labels,
                            data::ImageSize input);
/// One query for each box, at the lowest total cost (Carion et al., "End-to-End Object Detection
/// with Transformers", 2020).
ir::Value assign_to_queries(ir::Value edges, ir::Value scores, ir::Value labels);

/// The weights of DETR's box losses, in its matching as in its loss.
constexpr float kDistanceWeight = 5, kOverlapWeight = 2;

/// The Hungarian algorithm, by shortest augmenting paths. `costs` is [rows, columns], with no more
/// rows than columns. Returns each row's column.
std::vector<int64_t> cheapest_matching(const std::vector<double>& costs, int64_t rows,
                                       int64_t columns);

}  // namespace onnxgrad::boxes
