// The threads of a grid, which run on the host one at a time.
#pragma once

#include <span>

#include "stand_in.hpp"

struct Place {
  unsigned x, y, z = 0;
};

namespace stand_in {

constexpr unsigned kMostThreads = 256, kWarpSize = 32;

/// Runs `body` in each thread, with `shared_bytes` of dynamic shared memory.
void run_grid(Place grid, Place block, size_t shared_bytes, std::function<void()> body);

/// An instruction of a whole warp. It gets what each lane has given, by the lanes' numbers.
using Collective = void (*)(std::span<void* const> lanes);
/// Returns once all lanes of the warp have called it, and `collective` has run.
void meet_warp(Collective collective, void* own);

}  // namespace stand_in
