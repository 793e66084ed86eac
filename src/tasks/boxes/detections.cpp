// `Findings::sums` counts each class's boxes, and `Findings::ranked` has the detections.
#include "tasks/boxes/detections.hpp"

namespace onnxgrad::boxes {
namespace {

constexpr float kSuppressedOverlap = 0.6F;
constexpr size_t kMostDetections = 300;
// COCO's: IoUs from 0.5 to 0.95, recalls from 0 to 1, and detections of a class in an image.
constexpr int kThresholds = 10, kRecalls = 101, kMostOfClass = 100;

/// The mean, over the recalls, of the best precision that reaches each.
double average_precision(std::span<const Ranked> ranking, int threshold, double boxes) {
  std::vector<double> precisions, recalls;
  double hits = 0, counted = 0;
  for (const Ranked& each : ranking) {
    if ((each.ignored >> threshold & 1) != 0) continue;
    hits += each.hits >> threshold & 1;
    precisions.push_back(hits / ++counted);
    recalls.push_back(hits / boxes);
  }
  for (size_t i = precisions.size(); i > 1; --i)
    precisions[i - 2] = std::max(precisions[i - 2], precisions[i - 1]);
  double total = 0;
  for (int step = 0; step < kRecalls; ++step) {
    const auto reached = std::ranges::lower_bound(recalls, step * 0.01);
    total += reached != recalls.end() ? precisions[reached - recalls.begin()] : 0;
  }
  return total / kRecalls;
}

}  // namespace

std::vector<Detection> detections_among(std::span<const float> candidates, double threshold,
                                        bool suppresses) {
  const size_t count = candidates.size() / 6;
  std::vector<Detection> all, kept;
  for (size_t i = 0; i < count; ++i) {
    const auto row = [&](size_t index) { return candidates[index * count + i]; };
    if (row(4) >= threshold)
      all.push_back({{row(0), row(1), row(2), row(3)}, row(4), static_cast<int32_t>(row(5))});
  }
  std::ranges::stable_sort(all, std::greater<>(), &Detection::score);
  for (const Detection& own : all) {
    const auto hides = [&](const Detection& better) {
      return better.label == own.label && iou(better.edges, own.edges) > kSuppressedOverlap;
    };
    if (!suppresses || std::ranges::none_of(kept, hides)) kept.push_back(own);
    if (kept.size() == kMostDetections) break;
  }
  return kept;
}

void match_detections(const std::vector<Detection>& detections,
                      std::span<const data::LabelBox> labels, Findings& findings) {
  for (const data::LabelBox& label : labels) {
    if (label.label >= 0 && label.is_crowd == 0)
      findings.add_to_sum(static_cast<size_t>(label.label), 1);
  }
  std::vector<uint16_t> taken(labels.size());  // A bit for each threshold.
  std::map<int32_t, int> counts;
  for (const Detection& own : detections) {
    if (++counts[own.label] > kMostOfClass) continue;
    std::vector<std::pair<size_t, double>> overlaps;
    double in_crowd = 0;  // The largest share of it that lies in one.
    for (size_t i = 0; i < labels.size(); ++i) {
      if (labels[i].label != static_cast<float>(own.label)) continue;
      const Edges edges = Edges::of(labels[i]);
      if (labels[i].is_crowd == 0) overlaps.emplace_back(i, iou(own.edges, edges));
      if (labels[i].is_crowd != 0)
        in_crowd = std::max<double>(
            in_crowd, intersection(own.edges, edges) / std::max(own.edges.area(), kTinyArea));
    }
    Ranked& ranked = findings.ranked.emplace_back(Ranked{own.label, own.score, 0});
    for (int threshold = 0; threshold < kThresholds; ++threshold) {
      const auto bit = static_cast<uint16_t>(1 << threshold);
      const double least = 0.5 + 0.05 * threshold;
      std::pair<size_t, double> best{labels.size(), least};
      for (const auto& each : overlaps) {
        if ((taken[each.first] & bit) == 0 && each.second >= best.second) best = each;
      }
      if (best.first < labels.size()) {
        taken[best.first] |= bit;
        ranked.hits |= bit;
      } else if (in_crowd >= least) {
        ranked.ignored |= bit;
      }
    }
  }
}

void measure_precision(Findings& findings, Metrics& metrics) {
  findings.figure_names = {"boxes", "ap50", "ap"};
  for (int64_t label = 0; label < std::ssize(findings.sums); ++label) {
    if (findings.sums[label] > 0) findings.figures[label] = {findings.sums[label], 0, 0};
  }
  each_ranking(findings.ranked, [&](std::span<const Ranked> ranking) {
    const auto own = findings.figures.find(ranking[0].label);
    for (int threshold = 0; threshold < kThresholds && own != findings.figures.end(); ++threshold) {
      const double precision = average_precision(ranking, threshold, own->second[0]);
      own->second[1] += threshold == 0 ? precision : 0;
      own->second[2] += precision / kThresholds;
    }
  });
  for (const auto& [label, own] : findings.figures) {
    metrics["map50"] += own[1] / static_cast<double>(findings.figures.size());
    metrics["map"] += own[2] / static_cast<double>(findings.figures.size());
  }
}

}  // namespace onnxgrad::boxes
