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

/// One launch for jobs of one kind.
std::function<void()> launch_of(std::vector<Job> jobs) {
  Job all = std::move(jobs[0]);
  const size_t room = all.most_jobs * all.words.size();
  for (const Job& job : std::span(jobs).subspan(1))
    all.words.insert(all.words.end(), job.words.begin(), job.words.end());
  all.words.resize(room);
  all.grid.jobs = std::ssize(jobs);
  return [all = std::move(all)]() mutable {
    all.gpu->launch(all.function->loaded, all.grid, all.words.data());
  };
}

auto kind_of(const Job& job) {
  return std::tuple(job.function, job.grid.blocks_x, job.grid.blocks_y, job.grid.threads_x,
                    job.grid.threads_y);
}

}  // namespace

void TaskList::add(std::function<void()> queue, std::vector<Access> accesses) {
  work_.emplace_back(std::move(queue));
  accesses_.push_back(std::move(accesses));
}

void TaskList::add(Job job, std::vector<Access> accesses) {
  work_.emplace_back(std::move(job));
  accesses_.push_back(std::move(accesses));
}

std::vector<Task> TaskList::take(int lanes, bool joins) {
  std::vector<Task> tasks;
  Lanes chains(lanes);
  std::vector<std::vector<int>> hazards(work_.size());
  std::vector<int> task_of(work_.size(), -1);
  const auto emit = [&](const std::vector<int>& group) {
    std::vector<int> after;
    std::vector<Job> jobs;
    for (const int member : group) {
      for (const int earlier : hazards[member]) after.push_back(task_of[earlier]);
      task_of[member] = static_cast<int>(tasks.size());
      if (Job* job = std::get_if<Job>(&work_[member])) jobs.push_back(std::move(*job));
    }
    tasks.push_back(
        {jobs.empty() ? std::move(std::get<0>(work_[group[0]])) : launch_of(std::move(jobs)),
         chains.add(std::move(after))});
  };
  std::vector<std::vector<int>> waiting;  // Groups of one kind each. Nothing depends on them yet.
  const auto emit_waiting = [&](const auto& is_due) {
    std::erase_if(waiting, [&](const std::vector<int>& group) {
      return is_due(group) && (emit(group), true);
    });
  };

  Ranges ranges;
  for (int index = 0; index < std::ssize(work_); ++index) {
    std::vector<int>& own = hazards[index];
    for (size_t i = 0; (lanes > 1 || joins) && i < accesses_[index].size(); ++i)
      ranges.use(accesses_[index][i], index, own);
    std::erase_if(own, [&](int earlier) { return earlier < 0 || earlier == index; });
    emit_waiting([&](const std::vector<int>& group) {
      return std::ranges::find_first_of(group, own) != group.end() ||
             group.size() == std::get<Job>(work_[group[0]]).most_jobs;
    });
    const Job* job = std::get_if<Job>(&work_[index]);
    if (!joins || job == nullptr || job->most_jobs == 1) {
      emit({index});
      continue;
    }
    const auto alike = std::ranges::find(
        waiting, kind_of(*job),
        [&](const std::vector<int>& group) { return kind_of(std::get<Job>(work_[group[0]])); });
    (alike != waiting.end() ? *alike : waiting.emplace_back()).push_back(index);
  }
  emit_waiting([](const std::vector<int>& /*group*/) { return true; });
  *this = {};
  return tasks;
}

}  // namespace onnxgrad::cuda
