// Lets Ctrl-C end long work, such as compiling, that has no callback of its own.
#pragma once

#include <chrono>
#include <functional>

namespace onnxgrad {

/// While it lives, long work on this thread calls `check` about ten times a second, at points where
/// throwing leaves nothing half done. A model's mutex may be held then.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  friend void poll_interrupt();
  std::function<void()> check_;
  InterruptScope* outer_;
  std::chrono::steady_clock::time_point checked_{};
};

/// Marks such a point. It costs a reading of the clock.
void poll_interrupt();

}  // namespace onnxgrad
