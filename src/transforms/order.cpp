// List scheduling.
#include "transforms/order.hpp"

#include <queue>

namespace onnxgrad::ir {
namespace {

bool is_eager(const Step& step) {
  constexpr int64_t kSmall = 4096;
  if (step.phase == Phase::Update || is_effect(step.op)) return true;
  return step.op == Op::Elementwise &&
         (step.expression.size <= kSmall || step.expression.stores.empty() ||
          step.expression.stores[0].reduces());
}

}  // namespace

Hazards::Hazards(const Schedule& schedule)
    : schedule_(schedule), writers_(schedule.buffers.size(), -1), readers_(writers_.size()) {}

std::vector<int> Hazards::before(const Step& step) const {
  std::vector<int> positions;
  positions.reserve(32);
  step.each_read([&](const View& view) { positions.push_back(writers_[view.buffer]); });
  step.each_write([&](const View& view) {
    positions.push_back(writers_[view.buffer]);
    positions.insert(positions.end(), readers(view.buffer).begin(), readers(view.buffer).end());
  });
  if (step.can_fail() || schedule_.writes_state(step)) positions.push_back(last_effect_);
  std::erase(positions, -1);
  return positions;
}

void Hazards::record(const Step& step, int position) {
  step.each_read([&](const View& view) { readers_[view.buffer].push_back(position); });
  step.each_write([&](const View& view) {
    writers_[view.buffer] = position;
    readers_[view.buffer].clear();
  });
  if (step.can_fail()) last_effect_ = position;
}

void delay_large_results(Schedule& schedule) {
  std::vector<Step>& steps = schedule.steps;
  // A weight counts too, since its update would have to wait as well.
  const auto bytes = [&](const View& view) {
    const Buffer& buffer = schedule.buffers[view.buffer];
    return buffer.kind == Buffer::State ? buffer.tensor.bytes() : buffer.bytes;
  };
  std::vector<bool> varies(schedule.buffers.size());
  const auto reads_varying = [&](const Step& step) {
    bool found = false;
    step.each_read([&](const View& view) {
      found = found || varies[view.buffer] || schedule.buffers[view.buffer].kind == Buffer::Input;
    });
    return found;
  };
  for (const Step& step : steps) {
    if (reads_varying(step)) step.each_write([&](const View& view) { varies[view.buffer] = true; });
  }
  const auto waits = [&](const Step& step) {
    if (step.op == Op::MatMul) {
      size_t operands = 0;
      for (const View& view : step.inputs) operands += bytes(view);
      for (const View& view : step.prologue.loads) operands += bytes(view);
      return bytes(step.product) >= 2 * operands + (1 << 20);
    }
    return step.op == Op::Elementwise && step.phase == Phase::Forward && !is_eager(step) &&
           !reads_varying(step);
  };
  for (auto step = steps.end(); step != steps.begin();) {
    if (!waits(*--step)) continue;
    const auto must_follow = [&](const Step& later) {
      bool follows = schedule.writes_state(later);
      const auto visit = [&](const View& used) {
        step->each_write([&](const View& own) { follows = follows || own.buffer == used.buffer; });
      };
      later.each_read(visit);
      later.each_write(visit);
      return follows;
    };
    std::rotate(step, step + 1, std::find_if(step + 1, steps.end(), must_follow));
  }
}

void hoist_eager_steps(Schedule& schedule) {
  std::vector<Step>& steps = schedule.steps;
  std::vector<std::vector<int>> followers(steps.size());
  std::vector<size_t> waiting(steps.size());
  using Rank = std::pair<int, int>;
  std::priority_queue<Rank, std::vector<Rank>, std::greater<>> ready;
  const auto release = [&](int index) {
    ready.emplace(schedule.writes_state(steps[index]) ? 0 : is_eager(steps[index]) ? 1 : 2, index);
  };

  Hazards hazards(schedule);
  for (int index = 0; index < std::ssize(steps); ++index) {
    const std::vector<int> before = hazards.before(steps[index]);
    hazards.record(steps[index], index);
    for (const int earlier : before) followers[earlier].push_back(index);
    waiting[index] = before.size();
    if (before.empty()) release(index);
  }
  std::vector<Step> ordered;
  ordered.reserve(steps.size());
  while (!ready.empty()) {
    const int index = ready.top().second;
    ready.pop();
    ordered.push_back(std::move(steps[index]));
    for (const int follower : followers[index]) {
      if (--waiting[follower] == 0) release(follower);
    }
  }
  steps = std::move(ordered);
}

}  // namespace onnxgrad::ir
