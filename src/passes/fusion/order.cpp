// Hoisting is list scheduling. Of the launches that are ready, writes to state go first, then the
// eager ones, and then the rest, each group in its original order.
#include "passes/fusion/order.hpp"

#include <queue>

namespace onnxgrad::ir {
namespace {

/// Whether a launch should run as soon as its operands are ready.
bool is_eager(const Launch& launch) {
  constexpr int64_t kSmall = 4096;
  if (launch.phase == Phase::Update || is_effect(launch.op)) return true;
  return launch.op == Op::Elementwise &&
         (launch.expression.size <= kSmall || launch.expression.stores.empty() ||
          launch.expression.stores[0].reduces());
}

}  // namespace

Hazards::Hazards(const Schedule& schedule)
    : schedule_(schedule), writers_(schedule.buffers.size(), -1), readers_(writers_.size()) {}

std::vector<int> Hazards::before(const Launch& launch) const {
  std::vector<int> positions;
  positions.reserve(32);
  launch.each_read([&](const View& view) { positions.push_back(writers_[view.buffer]); });
  launch.each_write([&](const View& view) {
    positions.push_back(writers_[view.buffer]);
    positions.insert(positions.end(), readers(view.buffer).begin(), readers(view.buffer).end());
  });
  if (launch.can_fail() || schedule_.writes_state(launch)) positions.push_back(last_effect_);
  std::erase(positions, -1);
  return positions;
}

void Hazards::record(const Launch& launch, int position) {
  launch.each_read([&](const View& view) { readers_[view.buffer].push_back(position); });
  launch.each_write([&](const View& view) {
    writers_[view.buffer] = position;
    readers_[view.buffer].clear();
  });
  if (launch.can_fail()) last_effect_ = position;
}

void delay_large_results(Schedule& schedule) {
  std::vector<Launch>& launches = schedule.launches;
  // A weight counts too, since its update would have to wait as well.
  const auto bytes = [&](const View& view) {
    const Buffer& buffer = schedule.buffers[view.buffer];
    return buffer.kind == Buffer::State ? buffer.tensor.bytes() : buffer.bytes;
  };
  // For each buffer, whether it depends on an input of the program.
  std::vector<bool> varies(schedule.buffers.size());
  const auto reads_varying = [&](const Launch& launch) {
    bool found = false;
    launch.each_read([&](const View& view) {
      found = found || varies[view.buffer] || schedule.buffers[view.buffer].kind == Buffer::Input;
    });
    return found;
  };
  for (const Launch& launch : launches) {
    if (reads_varying(launch))
      launch.each_write([&](const View& view) { varies[view.buffer] = true; });
  }
  // Replicas exchange the weights' gradients in the order of the backward pass.
  const bool sends = std::ranges::count(launches, Op::Send, &Launch::op) > 0;
  const auto waits = [&](const Launch& launch) {
    if (launch.op == Op::MatMul) {
      if (sends && launch.phase == Phase::Backward) return false;
      size_t operands = 0;
      for (const View& view : launch.inputs) operands += bytes(view);
      for (const View& view : launch.prologue.loads) operands += bytes(view);
      return bytes(launch.product) >= 2 * operands + (1 << 20);
    }
    return launch.op == Op::Elementwise && launch.phase == Phase::Forward && !is_eager(launch) &&
           !reads_varying(launch);
  };
  for (auto launch = launches.end(); launch != launches.begin();) {
    if (!waits(*--launch)) continue;
    const auto must_follow = [&](const Launch& later) {
      bool follows = schedule.writes_state(later);
      const auto visit = [&](const View& used) {
        launch->each_write(
            [&](const View& own) { follows = follows || own.buffer == used.buffer; });
      };
      later.each_read(visit);
      later.each_write(visit);
      return follows;
    };
    std::rotate(launch, launch + 1, std::find_if(launch + 1, launches.end(), must_follow));
  }
}

void hoist_eager_launches(Schedule& schedule) {
  std::vector<Launch>& launches = schedule.launches;
  std::vector<std::vector<int>> followers(launches.size());
  std::vector<size_t> waiting(launches.size());
  using Rank = std::pair<int, int>;
  std::priority_queue<Rank, std::vector<Rank>, std::greater<>> ready;
  const auto release = [&](int index) {
    ready.emplace(schedule.writes_state(launches[index]) ? 0
                  : is_eager(launches[index])            ? 1
                                                         : 2,
                  index);
  };

  Hazards hazards(schedule);
  for (int index = 0; index < std::ssize(launches); ++index) {
    const std::vector<int> before = hazards.before(launches[index]);
    hazards.record(launches[index], index);
    for (const int earlier : before) followers[earlier].push_back(index);
    waiting[index] = before.size();
    if (before.empty()) release(index);
  }
  std::vector<Launch> ordered;
  ordered.reserve(launches.size());
  while (!ready.empty()) {
    const int index = ready.top().second;
    ready.pop();
    ordered.push_back(std::move(launches[index]));
    for (const int follower : followers[index]) {
      if (--waiting[follower] == 0) release(follower);
    }
  }
  launches = std::move(ordered);
}

}  // namespace onnxgrad::ir
