// The metrics follow scikit-learn's definitions.
#include "tasks/findings.hpp"

#include <algorithm>
#include <cstring>

namespace onnxgrad {
namespace {

template <class T>
void put_list(std::string& bytes, const std::vector<T>& list) {
  const size_t count = list.size();
  bytes.append(reinterpret_cast<const char*>(&count), sizeof(count));
  if (count > 0) bytes.append(reinterpret_cast<const char*>(list.data()), count * sizeof(T));
}

template <class T>
std::vector<T> take_list(std::string_view& bytes) {
  size_t count = 0;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&count), sizeof(count)));
  std::vector<T> list(count);
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(list.data()), count * sizeof(T)));
  return list;
}

using ConfusionCell = std::array<int64_t, 3>;

}  // namespace

void Findings::rank(const Tensor& scores, const Tensor& targets) {
  for (int64_t i = 0, count = scores.size(); i < count; ++i) {
    const float target = targets.data<float>()[i], score = scores.data<float>()[i];
    if (target >= 0)
      ranked.push_back({static_cast<int32_t>(i % scores.shape()[1]),
                        std::isnan(score) ? -INFINITY : score, static_cast<uint16_t>(target)});
  }
}

void Findings::add_to_sum(size_t index, double value) {
  if (index >= sums.size()) sums.resize(index + 1);
  sums[index] += value;
}

void Findings::note_loss(float loss, int64_t row) {
  if (!(loss > 0) || (worst.size() == kMostWorst && loss <= worst.back().loss)) return;
  worst.insert(std::ranges::upper_bound(worst, loss, std::greater<>(), &RowLoss::loss),
               {loss, row});
  worst.resize(std::min(worst.size(), kMostWorst));
}

std::string Findings::to_bytes() const {
  std::vector<ConfusionCell> cells;
  for (const auto& [pair, count] : confusion) cells.push_back({pair.first, pair.second, count});
  std::string bytes;
  put_list(bytes, cells);
  put_list(bytes, ranked);
  put_list(bytes, sums);
  put_list(bytes, worst);
  return bytes;
}

void Findings::add_bytes(std::string_view bytes) {
  for (const auto& [actual, predicted, count] : take_list<ConfusionCell>(bytes))
    confusion[{actual, predicted}] += count;
  for (const Ranked& each : take_list<Ranked>(bytes)) ranked.push_back(each);
  for (size_t index = 0; const double value : take_list<double>(bytes)) add_to_sum(index++, value);
  for (const auto& [loss, row] : take_list<RowLoss>(bytes))
    note_loss(static_cast<float>(loss), row);
}

std::map<int64_t, ClassCounts> class_counts(const Confusion& confusion) {
  std::map<int64_t, ClassCounts> counts;
  for (const auto& [pair, count] : confusion) {
    counts[pair.first].actual += static_cast<double>(count);
    counts[pair.second].predicted += static_cast<double>(count);
    if (pair.first == pair.second) counts[pair.first].hits += static_cast<double>(count);
  }
  return counts;
}

void measure_f1(const std::map<int64_t, ClassCounts>& counts, Findings& findings,
                Metrics& metrics) {
  findings.figure_names = {"samples", "precision", "recall", "f1"};
  for (const auto& [label, own] : counts) {
    const double f1 = 2 * own.hits / (own.actual + own.predicted);
    findings.figures[label] = {own.actual, own.hits / own.predicted, own.hits / own.actual, f1};
    metrics["f1"] += f1 / static_cast<double>(counts.size());
  }
}

void each_ranking(std::vector<Ranked>& ranked,
                  const std::function<void(std::span<const Ranked>)>& visit) {
  std::ranges::stable_sort(ranked, {},
                           [](const Ranked& each) { return std::pair(each.label, -each.score); });
  for (auto first = ranked.begin(); first != ranked.end();) {
    const auto end =
        std::ranges::upper_bound(first, ranked.end(), first->label, {}, &Ranked::label);
    visit({first, end});
    first = end;
  }
}

void measure_auc(Findings& findings, Metrics& metrics) {
  double total = 0, classes = 0;
  each_ranking(findings.ranked, [&](std::span<const Ranked> ranking) {
    // The share of the pairs of a positive and a negative that are in order. A tie counts half.
    double positives = 0, negatives = 0, in_order = 0;
    for (size_t first = 0, end = 0; first < ranking.size(); first = end) {
      double tied = 0;
      for (; end < ranking.size() && ranking[end].score == ranking[first].score; ++end)
        tied += ranking[end].hits;
      const double others = static_cast<double>(end - first) - tied;
      in_order += others * (positives + tied / 2);
      positives += tied;
      negatives += others;
    }
    if (positives * negatives == 0) return;
    total += in_order / (positives * negatives);
    ++classes;
  });
  if (classes > 0) metrics["auc"] = total / classes;
}

}  // namespace onnxgrad
