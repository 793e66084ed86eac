// Collects curves and kernel times during a call of `fit`, and writes them as an HTML report. It
// changes no result.
#pragma once

#include <chrono>

#include "tasks/findings.hpp"
#include "train/defaults/preparation.hpp"

namespace onnxgrad {

class Report {
 public:
  /// Without validation data, the metrics are measured on this many training samples.
  static constexpr int64_t kSamples = 2000;

  Report(Trainer::State& state, const FitOptions& options, const RunData& data)
      : state_(state), options_(options), data_(data) {}

  /// Whether the next step's kernels should be timed.
  bool wants_times() const;
  /// The caller holds the model's mutex.
  void add_step(double loss, double lr, double loss_scale);
  /// `on_some` are the metrics on some training data, if there is no other. `is_kept` says that the
  /// run, if it ended here, would keep this epoch's weights. It may write the page.
  void add_epoch(const std::vector<Metrics>& history, Findings findings, const Metrics& on_some,
                 bool is_kept);
  void write(const std::vector<Metrics>& history);

 private:
  using Clock = std::chrono::steady_clock;
  /// Sums over consecutive steps, which make one point of a curve. `place` sums their step numbers.
  struct Span {
    double steps, place, loss, lr, scale_exponent;
  };
  struct KernelTotal {
    KernelTime sum;
    int64_t calls;
  };

  void add_times();
  std::string facts(const std::vector<Metrics>& history) const;
  std::string curves(const std::vector<Metrics>& history) const;
  std::string kernels() const;

  Trainer::State& state_;
  const FitOptions& options_;
  const RunData& data_;
  Clock::time_point start_ = Clock::now(), next_write_{};
  int64_t steps_ = 0, timed_steps_ = 0;
  double steps_per_span_ = 1;
  std::vector<Span> spans_;
  std::vector<std::pair<double, double>> held_;
  std::vector<Metrics> on_some_;
  std::map<std::string, KernelTotal> kernels_;
  Findings findings_;
  size_t findings_epoch_ = 0;
};

}  // namespace onnxgrad
