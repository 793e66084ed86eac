// Finds hazards between address ranges, and assigns the tasks to a bounded number of lanes.
#include "cuda/tasks.hpp"

#include <algorithm>
#include <map>

namespace onnxgrad::cuda {
namespace {

/// An interval map from addresses to their last writer and the readers after it.
class Ranges {
 public:
  /// Adds to `after` the tasks that this access must follow.
  void use(const Access& access, int task, std::vector<int>& after) {
    const auto start = reinterpret_cast<uintptr_t>(access.start);
    const auto first = cut(start), end = cut(start + access.bytes);
    for (auto range = first; range != end; ++range) {
      Users& users = range->second;
      after.push_back(users.writer);
      if (access.writes) after.insert(after.end(), users.readers.begin(), users.readers.end());
      if (!access.writes) users.readers.push_back(task);
    }
    if (!access.writes || first == end) return;
    first->second = {task};
    ranges_.erase(std::next(first), end);
  }

 private:
  struct Users {
    int writer = -1;
    std::vector<int> readers{};  // Since that write.
  };

  /// Splits the range that contains `address`, and returns the part that starts there.
  std::map<uintptr_t, Users>::iterator cut(uintptr_t address) {
    return ranges_.try_emplace(address, std::prev(ranges_.upper_bound(address))->second).first;
  }

  std::map<uintptr_t, Users> ranges_{{0, {}}};  // Each ends where the next starts.
};

/// A lane is like a stream: a task that joins it depends on all earlier tasks in it. Each task has
/// a vector clock over the lanes, which shows the dependencies that others already imply.
class Lanes {
 public:
  explicit Lanes(int count) : ends_(count, -1) {}

  /// Adds the next task. Takes all tasks that it must follow, and returns those that need an edge.
  std::vector<int> add(std::vector<int> hazards) {
    std::ranges::sort(hazards, std::greater<>());
    std::vector<int> named, known(ends_.size(), -1);
    const auto follow = [&](int task) {
      if (task < 0 || known[lane_of_[task]] >= task) return;
      named.push_back(task);
      for (size_t lane = 0; lane < known.size(); ++lane)
        known[lane] = std::max(known[lane], known_[task][lane]);
    };
    std::ranges::for_each(hazards, follow);
    // Prefer the most recently used lane that the task waits for anyway. Otherwise take the lane
    // that has been idle longest.
    size_t lane = std::ranges::min_element(ends_) - ends_.begin();
    for (size_t other = 0; other < ends_.size(); ++other) {
      if (known[other] == ends_[other] && ends_[other] > ends_[lane]) lane = other;
    }
    follow(ends_[lane]);
    std::erase_if(named, [&](int task) {
      return task != named.back() && known_[named.back()][lane_of_[task]] >= task;
    });
    known[lane] = ends_[lane] = static_cast<int>(lane_of_.size());
    lane_of_.push_back(lane);
    known_.push_back(std::move(known));
    return named;
  }

 private:
  std::vector<int> ends_;  // The last task in each lane.
  std::vector<size_t> lane_of_;
  // The vector clocks: known_[task][lane] is the last task of that lane that `task` is or follows.
  std::vector<std::vector<int>> known_;
};

}  // namespace

void TaskList::add(std::function<void()> queue, std::vector<Access> accesses) {
  tasks_.push_back({std::move(queue)});
  accesses_.push_back(std::move(accesses));
}

std::vector<Task> TaskList::take(int lanes) {
  Ranges ranges;
  Lanes chains(lanes);
  for (int task = 0; task < std::ssize(tasks_); ++task) {
    std::vector<int> hazards;
    for (size_t i = 0; lanes > 1 && i < accesses_[task].size(); ++i)
      ranges.use(accesses_[task][i], task, hazards);
    std::erase(hazards, task);
    tasks_[task].after = chains.add(std::move(hazards));
  }
  accesses_.clear();
  return std::exchange(tasks_, {});
}

}  // namespace onnxgrad::cuda
