// New pins are taken before old ones are let go, so a tensor that is soon used again stays loaded.
#include "runtime/pin_window.hpp"

namespace onnxgrad {

std::vector<PageableUse> pageable_uses(const ir::Schedule& schedule) {
  std::vector<PageableUse> uses;
  for (size_t index = 0; index < schedule.launches.size(); ++index) {
    const auto first = std::ssize(uses);
    const auto add = [&](const ir::View& view, bool writes) {
      std::shared_ptr<Pageable> pageable = Pageable::of(schedule.buffers[view.buffer].tensor);
      if (pageable && std::ranges::count(uses.begin() + first, uses.end(), pageable,
                                         &PageableUse::pageable) == 0)
        uses.push_back({index, std::move(pageable), writes});
    };
    schedule.launches[index].each_write([&](const ir::View& view) { add(view, true); });
    schedule.launches[index].each_read([&](const ir::View& view) { add(view, false); });
  }
  return uses;
}

PinWindow::PinWindow(std::span<const PageableUse> uses) : waiting_(uses) { Pin::release_recent(); }

void PinWindow::advance_to(size_t launch) {
  const auto pin_while = [&](const auto& is_due) {
    for (; !waiting_.empty(); waiting_ = waiting_.subspan(1)) {
      const PageableUse& use = waiting_[0];
      if (use.pageable->home() == Pageable::Memory) continue;
      if (!is_due(use)) return;
      pins_.emplace_back(&use, Pin(use.pageable));
    }
  };
  pin_while([&](const PageableUse& use) { return use.launch == launch; });
  while (!pins_.empty() && pins_.front().first->launch < launch) pins_.pop_front();
  size_t ahead = 0;
  for (const auto& [use, pin] : pins_)
    ahead += use->launch > launch ? use->pageable->memory().size() : 0;
  pin_while([&](const PageableUse& use) {
    return (ahead += use.pageable->memory().size()) <= kLookahead;
  });
  for (const auto& [use, pin] : pins_) pin.prefetch();
  for (const auto& [use, pin] : pins_) {
    if (use->launch == launch) pin.load(use->writes);
  }
}

}  // namespace onnxgrad
