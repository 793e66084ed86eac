// Collects curves and kernel times during a call of `fit`, and writes them as an HTML report. It
// changes no result.
#pragma once

#include <chrono>

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

class Report {
 public:
  /// Without validation data, accuracy is measured on this many training samples.
  static constexpr int64_t kSamples = 2000;

  Report(Trainer::State& state, const FitOptions& options, const data::Loader& loader)
      : state_(state), options_(options), loader_(loader) {}

  /// Whether the next step's kernels should be timed.
  bool wants_times() const;
  /// The caller holds the model's mutex.
  void add_step(double loss, double lr, double loss_scale);
  /// `is_kept` says that the run, if it ended here, would keep this epoch's weights. It may write
  /// the page.
  void add_epoch(const std::vector<Metrics>& history, Confusion confusion, bool is_kept);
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
  const data::Loader& loader_;
  Clock::time_point start_ = Clock::now(), written_{};
  int64_t steps_ = 0, timed_steps_ = 0;
  double steps_per_span_ = 1;
  std::vector<Span> spans_;
  std::vector<std::pair<double, double>> accuracies_, held_;
  std::map<std::string, KernelTotal> kernels_;
  Confusion confusion_;
  size_t confusion_epoch_ = 0;
};

}  // namespace onnxgrad
