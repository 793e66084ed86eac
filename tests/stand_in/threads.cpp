// Each thread is a fiber. The lanes of a warp take turns at each of its instructions, and a warp
// runs all the way to a barrier before the next one starts. So a missing barrier gives a wrong
// result.
#include "threads.hpp"

#include <ucontext.h>

#include <array>
#include <csetjmp>

extern "C" {
Place threadIdx, blockIdx, blockDim, gridDim;
char* block_memory;
}

namespace stand_in {
namespace {

enum class Stop : uint8_t { End, Barrier, Warp };

struct Fiber {
  std::jmp_buf place;
  Stop stop = Stop::End;
  Collective collective = nullptr;  // With `given`, for Stop::Warp.
  void* given = nullptr;
  alignas(64) std::array<char, 1 << 16> stack;
};

std::vector<Fiber> fibers;
Fiber* running = nullptr;  // Null for a thread that has none.
std::jmp_buf scheduler;
std::function<void()> thread_body;
bool is_backwards = false;  // Every other launch runs in the opposite order, so that a race shows.

void yield(Stop stop) {
  REQUIRE(running != nullptr);
  running->stop = stop;
  if (_setjmp(running->place) == 0) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (yield(Stop::End);; yield(Stop::End)) thread_body();
}

/// Only this first switch is slow.
void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned in_order(unsigned turn, unsigned count) { return is_backwards ? count - 1 - turn : turn; }

/// Sets threadIdx for the thread whose turn it is, and returns its number.
unsigned choose_thread(unsigned turn) {
  const unsigned own = in_order(turn, blockDim.x * blockDim.y);
  threadIdx = {own & (blockDim.x - 1), own >> std::countr_zero(blockDim.x)};
  return own;
}

void resume(Fiber& fiber) {
  running = &fiber;
  if (_setjmp(scheduler) == 0) _longjmp(fiber.place, 1);
  running = nullptr;
}

/// Runs the warp whose turns start at `first` up to a barrier or its end, and says which. All its
/// lanes must reach the same instructions. With `has_begun`, its first lane has had a turn.
Stop run_warp(unsigned first, unsigned size, bool has_begun) {
  const Fiber& leader = fibers[first];
  std::array<void*, kWarpSize> lanes{};
  for (;; has_begun = false) {
    for (unsigned turn = first; turn < first + size; ++turn) {
      Fiber& fiber = fibers[turn];
      const unsigned own = choose_thread(turn);
      if (!has_begun || turn != first) resume(fiber);
      REQUIRE(fiber.stop == leader.stop &&
              (fiber.stop != Stop::Warp || fiber.collective == leader.collective));
      lanes[own % kWarpSize] = fiber.given;
    }
    if (leader.stop != Stop::Warp) return leader.stop;
    leader.collective(std::span(lanes).first(size));
  }
}

/// All threads of a block must reach the same barriers.
void run_block() {
  const unsigned count = blockDim.x * blockDim.y, size = std::min(count, kWarpSize);
  choose_thread(0);
  resume(fibers[0]);
  if (fibers[0].stop == Stop::End) {
    // The first thread has not waited, so none may, and the others need no fibers.
    for (unsigned turn = 1; turn < count; ++turn) {
      choose_thread(turn);
      thread_body();
    }
    return;
  }
  for (bool is_first = true; fibers[0].stop != Stop::End; is_first = false) {
    const Stop stop = run_warp(0, size, is_first);
    for (unsigned first = size; first < count; first += size)
      REQUIRE(run_warp(first, size, false) == stop);
  }
}

}  // namespace

void run_grid(Place grid, Place block, size_t shared_bytes, std::function<void()> body) {
  constexpr int kGuardBytes = 64;
  is_backwards = !is_backwards;
  if (fibers.empty()) {
    fibers = std::vector<Fiber>(kMostThreads);
    for (Fiber& fiber : fibers) start(fiber);
  }
  std::vector<char> shared(shared_bytes + kGuardBytes, -1);
  block_memory = shared.data();
  gridDim = grid;
  blockDim = block;
  thread_body = std::move(body);
  for (unsigned turn = 0, count = grid.x * grid.y * grid.z; turn < count; ++turn) {
    const unsigned own = in_order(turn, count);
    blockIdx = {own % grid.x, own / grid.x % grid.y, own / grid.x / grid.y};
    run_block();
  }
  REQUIRE(std::count(shared.end() - kGuardBytes, shared.end(), char(-1)) == kGuardBytes);
}

void meet_warp(Collective collective, void* own) {
  REQUIRE(running != nullptr);
  running->collective = collective;
  running->given = own;
  yield(Stop::Warp);
}

}  // namespace stand_in

// NOLINTNEXTLINE(bugprone-reserved-identifier): it is CUDA's name.
extern "C" void __syncthreads() { stand_in::yield(stand_in::Stop::Barrier); }
