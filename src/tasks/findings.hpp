// What a pass over labelled data collects beside its loss, and the metrics that tasks share.
#pragma once

#include <span>

#include "train/fit/fit_place.hpp"

namespace onnxgrad {

/// One answer with a score, for metrics that rank them.
struct Ranked {
  int32_t label;
  float score;
  uint16_t hits;         // Whether it is right. For a box, a bit for each threshold of overlap.
  uint16_t ignored = 0;  // Likewise, whether it is neither right nor wrong.
};

struct Findings {
  static constexpr size_t kMostWorst = 12;

  /// Counts pairs of classes. An `actual` below 0 is skipped.
  template <class T>
  void count_pairs(std::span<const T> actual, const T* predicted) {
    auto last = confusion.end();  // Neighbouring pixels mostly have the same pair.
    for (const int64_t own : actual) {
      const std::pair<int64_t, int64_t> pair(own, *predicted++);
      if (own < 0) continue;
      if (last == confusion.end() || last->first != pair) last = confusion.try_emplace(pair).first;
      ++last->second;
    }
  }
  /// From float32 [samples, classes]. A target is 0 or 1, or below 0 to be skipped.
  void rank(const Tensor& scores, const Tensor& targets);
  void add_to_sum(size_t index, double value);
  void note_loss(float loss, int64_t row);
  /// For pooling among replicas.
  std::string to_bytes() const;
  void add_bytes(std::string_view bytes);

  Confusion confusion;
  std::vector<Ranked> ranked;
  std::vector<double> sums;  // Whatever a task adds up.
  struct RowLoss {
    double loss;
    int64_t row;
  };
  std::vector<RowLoss> worst;  // The highest losses, in falling order.

  /// Figures for each class, which measuring leaves here. The first is how often it occurs.
  std::vector<std::string> figure_names;
  std::map<int64_t, std::vector<double>> figures;
};

/// For each class: its true positives, its labels, and its predictions.
struct ClassCounts {
  double hits = 0, actual = 0, predicted = 0;
};
std::map<int64_t, ClassCounts> class_counts(const Confusion& confusion);
/// Adds "f1", the mean over the classes that occur as labels or as predictions, and sets `figures`.
void measure_f1(const std::map<int64_t, ClassCounts>& counts, Findings& findings, Metrics& metrics);
/// Adds "auc": the area under the ROC curve, as the mean over the classes that have one.
void measure_auc(Findings& findings, Metrics& metrics);
/// Sorts by label and then by falling score, and calls `visit` with each label's.
void each_ranking(std::vector<Ranked>& ranked,
                  const std::function<void(std::span<const Ranked>)>& visit);

}  // namespace onnxgrad
