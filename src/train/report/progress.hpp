// One epoch's progress on standard error: a bar on a terminal, and elsewhere a line now and then.
#pragma once

#include <chrono>

#include "onnxgrad/trainer.hpp"

namespace onnxgrad {

class Progress {
 public:
  /// The speed is shown in `unit`s a second.
  Progress(bool shown, std::string title, std::optional<int64_t> batches, const char* unit);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// After a batch of that many samples.
  void update(int64_t done, int64_t samples, const Metrics& metrics);
  void finish(const Metrics& metrics);

 private:
  double seconds() const;
  std::string speed() const;
  void print(const std::string& text, bool lasting);

  bool shown_, on_terminal_;
  bool line_open_ = false;
  std::string title_;
  std::optional<int64_t> batches_;
  const char* unit_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double last_shown_ = 0, last_batch_ = 0;
  int64_t batches_seen_ = 0, samples_seen_ = 0;  // Without those before a resumed run.
};

}  // namespace onnxgrad
