// Pins the pageable tensors of one run of a schedule: those of the launch in progress, and those
// of the next few, so that they load while it works.
#pragma once

#include <deque>

#include "core/paging.hpp"
#include "passes/schedule/schedule.hpp"

namespace onnxgrad {

/// The most bytes that are pinned ahead of their use.
constexpr size_t kLookahead = 16 << 20;

struct PageableUse {
  size_t launch;
  std::shared_ptr<Pageable> pageable;
  bool writes;
};

/// In the order of the launches. Each of them names a pageable at most once.
std::vector<PageableUse> pageable_uses(const ir::Schedule& schedule);

class PinWindow {
 public:
  explicit PinWindow(std::span<const PageableUse> uses);
  /// Returns once all that `launch` uses is loaded.
  void advance_to(size_t launch);

 private:
  std::span<const PageableUse> waiting_;
  std::deque<std::pair<const PageableUse*, Pin>> pins_;
};

}  // namespace onnxgrad
