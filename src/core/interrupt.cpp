// The innermost scope of each thread.
#include "core/interrupt.hpp"

#include <utility>

namespace onnxgrad {
namespace {

thread_local InterruptScope* innermost_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

void poll_interrupt() {
  InterruptScope* const scope = innermost_scope;
  if (scope == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (scope->checked_ == decltype(now)()) scope->checked_ = now;
  if (now - scope->checked_ < std::chrono::milliseconds(100)) return;
  scope->checked_ = now;
  scope->check_();
}

}  // namespace onnxgrad
