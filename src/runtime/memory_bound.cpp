// A run's peak is what the process holds now, what it has allocated but not yet used, the arena,
// and what the largest launch loads from outside memory.
#include "runtime/memory_bound.hpp"

#include <set>

#include "core/fail.hpp"
#include "passes/rematerialize.hpp"
#include "runtime/pin_window.hpp"

namespace onnxgrad {
namespace {

using Pageables = std::vector<std::shared_ptr<Pageable>>;

/// Up to this much work, which covers one more forward pass, recomputing comes before the disk.
constexpr double kMildWork = 1.4;
constexpr int kBudgetStride = 4;
/// For what cannot be foreseen, such as the next batches and compiling the next program.
constexpr int64_t kMargin = 16 << 20, kMarginOfLaunch = 4 << 10, kBatchesHeld = 3;
/// The least bound that an error names must hold in another process too.
constexpr int64_t kBetweenRuns = 12 << 20;

int64_t bytes_in(const Pageable& pageable) { return std::ssize(pageable.memory()); }

int64_t bytes_in(const std::vector<ir::Type>& types) {
  int64_t bytes = 0;
  for (const ir::Type& type : types) {
    if (type.dtype != DType::Undefined)
      bytes += element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype));
  }
  return bytes;
}

Pageables pageables_among(const std::vector<Tensor>& tensors) {
  Pageables found;
  std::set<const Pageable*> seen{nullptr};
  for (const Tensor& tensor : tensors) {
    if (std::shared_ptr<Pageable> own = Pageable::of(tensor); seen.insert(own.get()).second)
      found.push_back(std::move(own));
  }
  return found;
}

void move_out(const MemoryBound& bound, const Pageables& movable, int64_t bytes) {
  int64_t moved = 0;
  for (const std::shared_ptr<Pageable>& pageable : movable) {
    if (moved >= bytes) break;
    pageable->move_to_scratch_file();
    moved += bytes_in(*pageable);
  }
  if (moved > 0 && bound.tell)
    bound.tell("optimizer state, and weights if need be, are kept in " + scratch_place());
}

class Planner {
 public:
  Planner(const MemoryBound& bound, Program& program, Arena& arena)
      : bound_(bound), program_(program), arena_(arena), uses_(pageable_uses(program.schedule())) {
    Pin::release_recent();
    for (const PageableUse& use : uses_) {
      const Pageable::Home home = use.pageable->home();
      if (home == Pageable::Memory || (home == Pageable::Origin && use.writes))
        held_.insert(use.pageable.get());
    }
    for (const std::shared_ptr<Pageable>& pageable : pageables_among(bound.movable())) {
      if (pageable->home() != Pageable::Memory && !held_.contains(pageable.get())) continue;
      held_.insert(pageable.get());
      movable_.push_back(pageable);
    }
    measure();
  }

  /// Shrinks the program as far as that is needed. Returns how many bytes must also leave memory.
  int64_t plan() {
    if (room_ - loaded_at_once(false) >= std::max(arena_bytes(), std::ssize(arena_.memory())))
      return 0;
    arena_.release();
    trim_heap();
    measure();
    const int64_t without_moving = room_ - loaded_at_once(false);
    if (without_moving > 0 && shrink_to(without_moving, kMildWork)) return 0;
    const int64_t room = room_ - loaded_at_once(true);
    int64_t most = room;
    for (const std::shared_ptr<Pageable>& pageable : movable_) most += bytes_in(*pageable);
    // Where one launch loads most of the state, moving that gains nothing.
    if (!shrink_to(std::max(most, without_moving), ir::kMostWork))
      refuse(arena_bytes() - std::max(most, without_moving));
    return arena_bytes() <= without_moving ? 0 : arena_bytes() - room;
  }

  void carry_out(int64_t excess) {
    if (has_shrunk_ && bound_.tell) bound_.tell("activations are computed again");
    move_out(bound_, movable_, excess);
    if (excess == 0 && !has_shrunk_ && !bound_.keeps_out) take_in();
  }

 private:
  int64_t arena_bytes() const { return static_cast<int64_t>(program_.arena_bytes()); }

  void measure() {
    const ir::Schedule& schedule = program_.schedule();
    room_ = spare_memory(bound_.max_memory);
    limit_ = room_ + static_cast<int64_t>(resident_bytes());
    room_ += static_cast<int64_t>(resident_bytes(arena_.memory()) - bound_.extra_bytes()) -
             kMargin - kMarginOfLaunch * std::ssize(schedule.launches) -
             kBatchesHeld * bytes_in(schedule.inputs) - bytes_in(schedule.outputs);
    for (const Pageable* pageable : held_)
      room_ -= bytes_in(*pageable) - static_cast<int64_t>(resident_bytes(pageable->memory()));
  }

  /// The most that a launch loads: as things are, or once all that can has left memory.
  int64_t loaded_at_once(bool after_moving) const {
    int64_t most = 0, own = 0;
    for (size_t i = 0; i < uses_.size(); ++i) {
      if (i > 0 && uses_[i].launch != uses_[i - 1].launch) own = 0;
      if (after_moving || !held_.contains(uses_[i].pageable.get()))
        most = std::max(most, own += bytes_in(*uses_[i].pageable));
    }
    return most;
  }

  bool shrink_to(int64_t bytes, double most_work) {
    const int64_t before = arena_bytes();
    const bool fits = program_.shrink(std::max<int64_t>(bytes, 0), most_work, kBudgetStride);
    has_shrunk_ = has_shrunk_ || arena_bytes() < before;
    return fits && bytes >= 0;
  }

  /// Keeps in memory what has been read on demand, but leaves room for larger batches.
  void take_in() const {
    int64_t room = room_ - loaded_at_once(false) - limit_ / 8 -
                   std::max(arena_bytes(), std::ssize(arena_.memory()));
    for (const PageableUse& use : uses_) {
      if (use.pageable->home() != Pageable::Origin || held_.contains(use.pageable.get()) ||
          bytes_in(*use.pageable) > room)
        continue;
      room -= bytes_in(*use.pageable);
      use.pageable->move_to_memory();
    }
  }

  [[noreturn]] void refuse(int64_t lacking) const {
    throw OverBound(fmt::format(
        "a step needs at least {} of memory, but {} {}",
        as_mebibytes(limit_ + lacking + kBetweenRuns),
        bound_.max_memory ? "max_memory is" : "the machine has room for",
        as_mebibytes(bound_.max_memory ? static_cast<int64_t>(*bound_.max_memory) : limit_)));
  }

  const MemoryBound& bound_;
  Program& program_;
  Arena& arena_;
  std::vector<PageableUse> uses_;
  std::set<const Pageable*> held_;  // What will be in memory, unless it is moved.
  Pageables movable_;               // Among those.
  int64_t limit_ = 0, room_ = 0;    // The second is for the arena, and for what launches load.
  bool has_shrunk_ = false;
};

}  // namespace

void fit_within(const MemoryBound& bound, Program& program, Arena& arena) {
  Planner planner(bound, program, arena);
  planner.carry_out(planner.plan());
}

void check_fit(const MemoryBound& bound, Program& program, Arena& arena) {
  Planner(bound, program, arena).plan();
}

void set_aside(const MemoryBound& bound, int64_t bytes, Arena& arena) {
  if (bytes == 0 || spare_memory(bound.max_memory) >= bytes + kMargin) return;
  arena.release();
  Pageables movable = pageables_among(bound.movable());
  std::erase_if(movable, [](const auto& each) { return each->home() != Pageable::Memory; });
  move_out(bound, movable, bytes + kMargin - spare_memory(bound.max_memory));
}

}  // namespace onnxgrad
