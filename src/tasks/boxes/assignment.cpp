// The kernels work on one image at a time, so that any thread can take some of a batch.
#include "tasks/boxes/assignment.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "graph/builders.hpp"
#include "tasks/boxes/geometry.hpp"

namespace onnxgrad::boxes {
namespace {

// TOOD's settings: how many anchors a box takes, and the power of the IoU in their alignment.
constexpr size_t kAnchorsOfBox = 13;
constexpr float kOverlapPower = 6;
/// So that a box which no anchor overlaps well yet still pulls at its own.
constexpr float kLeastAim = 0.3F;

/// One image's part of a kernel's operands and result.
struct Candidates {
  int64_t count, classes;
  const float *edges, *scores;
  std::vector<data::LabelBox> labels;  // Without filling, and without crowds.
  float* result;

  Edges box(int64_t i) const {
    return {edges[i], edges[count + i], edges[2 * count + i], edges[3 * count + i]};
  }
  float score(const data::LabelBox& label, int64_t i) const {
    return scores[static_cast<int64_t>(label.label) * count + i];
  }
  void assign(int64_t i, const data::LabelBox& label, float aim) const {
    float* target = result + i;
    for (const float value : {label.label, aim, label.left, label.top, label.right, label.bottom})
      *std::exchange(target, target + count) = value;
  }
};

ir::Value assignment(ir::Value edges, ir::Value scores, ir::Value labels,
                     const std::function<void(const Candidates&)>& assign) {
  const auto kernel = [assign](std::span<const Tensor> operands, std::span<const Tensor> results) {
    const int64_t count = operands[1].shape()[2], classes = operands[1].shape()[1],
                  most = operands[2].shape()[1];
    for (int64_t image = 0; image < operands[0].shape()[0]; ++image) {
      Candidates own{count,
                     classes,
                     operands[0].data<float>() + image * 4 * count,
                     operands[1].data<float>() + image * classes * count,
                     {},
                     results[0].data<float>() + image * 6 * count};
      for (const data::LabelBox& label :
           std::span(operands[2].data<data::LabelBox>() + image * most, most)) {
        if (label.label >= 0 && label.label < static_cast<float>(classes) && label.is_crowd == 0)
          own.labels.push_back(label);
      }
      std::fill_n(std::fill_n(own.result, count, -1.0F), 5 * count, 0.0F);
      assign(own);
    }
  };
  return ir::host_call(
      {cast(edges, DType::Float32), cast(scores, DType::Float32), cast(labels, DType::Float32)},
      {DType::Float32, {edges.size(0), 6, edges.size(2)}}, kernel, 1);
}

/// A level of the feature pyramid. Its anchors are the centres of its cells, row after row.
struct Grid {
  int64_t first, rows, columns;
  float cell_height, cell_width;  // As fractions of the input.
};

/// The grids, from the finest, that have so many anchors in all. Their strides double.
std::vector<Grid> grids_for(data::ImageSize input, int64_t anchors) {
  for (const int64_t finest : {8, 4, 16, 32, 2}) {
    std::vector<Grid> grids;
    int64_t count = 0;
    for (int64_t stride = finest; stride <= 128 && count < anchors; stride *= 2) {
      grids.push_back({count, ceil_div(input.height, stride), ceil_div(input.width, stride),
                       static_cast<float>(stride) / static_cast<float>(input.height),
                       static_cast<float>(stride) / static_cast<float>(input.width)});
      count += grids.back().rows * grids.back().columns;
    }
    if (count == anchors) return grids;
  }
  fail("its {} anchors do not lie on grids over an image of {} by {}, as YOLOv8's do", anchors,
       input.height, input.width);
}

/// The anchors whose centres lie in a box. On the finest grid, even a tiny one has the nearest.
std::vector<int64_t> anchors_within(const std::vector<Grid>& grids, const data::LabelBox& box) {
  std::vector<int64_t> anchors;
  for (const Grid& grid : grids) {
    const auto cells = [&](float start, float end, float cell, int64_t count) {
      const auto index = [&](float at) {
        return at > 0 ? static_cast<int64_t>(std::min(at, static_cast<float>(count))) : 0;
      };
      const int64_t first = index(start / cell + 0.5F), last = index(end / cell + 0.5F),
                    nearest = std::min(index((start + end) / 2 / cell), count - 1);
      return first < last || grid.first > 0 ? std::pair(first, last)
                                            : std::pair(nearest, nearest + 1);
    };
    const auto [top, bottom] = cells(box.top, box.bottom, grid.cell_height, grid.rows);
    const auto [left, right] = cells(box.left, box.right, grid.cell_width, grid.columns);
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t column = left; column < right; ++column)
        anchors.push_back(grid.first + row * grid.columns + column);
    }
  }
  return anchors;
}

void assign_aligned(const std::vector<Grid>& grids, const Candidates& image) {
  struct Claim {
    double alignment;
    float overlap;
    int64_t anchor;
    size_t box;
  };
  std::map<int64_t, Claim> by_anchor;
  for (size_t box = 0; box < image.labels.size(); ++box) {
    const data::LabelBox& label = image.labels[box];
    std::vector<Claim> claims;
    for (const int64_t anchor : anchors_within(grids, label)) {
      const float overlap = iou(image.box(anchor), Edges::of(label));
      const double alignment =
          image.score(label, anchor) * std::pow(double{overlap} + 1e-6, kOverlapPower);
      if (std::isfinite(alignment)) claims.push_back({alignment, overlap, anchor, box});
    }
    const auto end = claims.begin() + static_cast<int64_t>(std::min(kAnchorsOfBox, claims.size()));
    std::ranges::partial_sort(claims, end, {}, [](const Claim& claim) {
      return std::pair(-claim.alignment, claim.anchor);
    });
    // An anchor that two boxes claim goes to the one that it overlaps more.
    for (const Claim& claim : std::span(claims.begin(), end)) {
      Claim& held = by_anchor.try_emplace(claim.anchor, claim).first->second;
      if (claim.overlap > held.overlap) held = claim;
    }
  }
  // The scores to aim for are the alignments, scaled so that a box's best is its best IoU.
  std::vector<Claim> best(image.labels.size());
  for (const auto& [anchor, claim] : by_anchor) {
    best[claim.box].alignment = std::max(best[claim.box].alignment, claim.alignment);
    best[claim.box].overlap = std::max(best[claim.box].overlap, claim.overlap);
  }
  for (const auto& [anchor, claim] : by_anchor) {
    const Claim& top = best[claim.box];
    const double share = top.alignment > 0 ? claim.alignment / top.alignment : 1;
    image.assign(anchor, image.labels[claim.box],
                 static_cast<float>(share) * std::max(top.overlap, kLeastAim));
  }
}

void assign_matched(const Candidates& image) {
  const int64_t rows = std::min(std::ssize(image.labels), image.count);
  std::vector<double> costs;
  for (const data::LabelBox& label : std::span(image.labels).first(rows)) {
    for (int64_t query = 0; query < image.count; ++query) {
      const Edges own = image.box(query);
      // The L1 distance between centres and sizes.
      const auto distance = [](float start, float end) {
        return std::abs(start + end) / 2 + std::abs(end - start);
      };
      const float cost =
          kDistanceWeight * (distance(own.left - label.left, own.right - label.right) +
                             distance(own.top - label.top, own.bottom - label.bottom)) -
          kOverlapWeight * generalized_iou(own, Edges::of(label)) - image.score(label, query);
      costs.push_back(std::isfinite(cost) ? cost : 0);
    }
  }
  for (size_t box = 0; const int64_t query : cheapest_matching(costs, rows, image.count))
    image.assign(query, image.labels[box++], 1);
}

}  // namespace

ir::Value assign_to_anchors(ir::Value edges, ir::Value scores, ir::Value labels,
                            data::ImageSize input) {
  return assignment(edges, scores, labels,
                    std::bind_front(assign_aligned, grids_for(input, edges.size(2))));
}

ir::Value assign_to_queries(ir::Value edges, ir::Value scores, ir::Value labels) {
  return assignment(edges, scores, labels, assign_matched);
}

std::vector<int64_t> cheapest_matching(const std::vector<double>& costs, int64_t rows,
                                       int64_t columns) {
  // The potentials keep each reduced cost, cost - row's - column's, at 0 or above.
  std::vector<double> of_row(rows), of_column(columns);
  std::vector<int64_t> column_of(rows, -1), row_of(columns, -1);
  for (int64_t start = 0; start < rows; ++start) {
    // Dijkstra's search from the new row, until it reaches a column that is free.
    std::vector<double> distance(columns, INFINITY);
    std::vector<int64_t> reached_from(columns), settled;
    std::vector<bool> is_settled(columns);
    double length = 0;
    for (int64_t row = start; row >= 0; row = row_of[settled.back()]) {
      int64_t nearest = -1;
      for (int64_t column = 0; column < columns; ++column) {
        if (is_settled[column]) continue;
        if (const double own =
                length + costs[row * columns + column] - of_row[row] - of_column[column];
            own < distance[column])
          std::tie(distance[column], reached_from[column]) = std::pair(own, row);
        if (nearest < 0 || distance[column] < distance[nearest]) nearest = column;
      }
      length = distance[nearest];
      is_settled[settled.emplace_back(nearest)] = true;
    }
    of_row[start] += length;
    for (const int64_t column : settled) {
      if (row_of[column] >= 0) of_row[row_of[column]] += length - distance[column];
      of_column[column] -= length - distance[column];
    }
    for (int64_t column = settled.back(); column >= 0;) {
      row_of[column] = reached_from[column];
      column = std::exchange(column_of[row_of[column]], column);
    }
  }
  return column_of;
}

}  // namespace onnxgrad::boxes
