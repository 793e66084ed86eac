// What the parts of the stand-in share.
//
// It is stricter than a GPU where it can be. Work is done only when something waits for it, new
// memory is full of NaN and ends at a page that faults, and a broken rule ends the process.
//
// The variable STAND_IN may hold the words no_gpu, one_gpu, old_gpu, old_driver, small (64 MiB),
// no_libraries, which refuse all work, and dry, for which kernels are compiled but nothing is run.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <mutex>
#include <vector>

#define REQUIRE(holds) ((holds) ? void() : stand_in::broken(#holds, __FILE__, __LINE__))
/// The function of that name in the real library.
#define REAL(library, function) \
  reinterpret_cast<decltype(&function)>(dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), #function))

namespace stand_in {

constexpr int kMostSharedBytes = 227 << 10;

[[noreturn]] inline void broken(const char* rule, const char* file, int line) {
  fmt::print(stderr, "{}:{}: the stand-in requires {}\n", file, line, rule);
  std::abort();
}

inline bool is(const char* word) {
  const char* given = std::getenv("STAND_IN");
  return given != nullptr && std::string_view(given).find(word) != std::string_view::npos;
}

/// Every call holds one. It also requires a current context.
struct Call {
  Call();
  std::lock_guard<std::recursive_mutex> lock;
};

/// Adds to what `stand_in_count` returns for `name`.
void count(const char* name, int64_t amount = 1);
void queue(CUstream stream, std::function<void()> work);
bool is_capturing();
/// The bytes must lie within one allocation.
void require_memory(const void* start, size_t bytes, size_t alignment = 1);

enum class Type : uint8_t { Float, Half, Brain, E4M3, E5M2 };

inline float from_half(uint16_t bits) {
  // Its exponent and fraction, in a float32's places, are 2^112 times too small.
  const uint32_t moved = (bits & 0x7FFFU) << 13;
  const float size = moved >= 0x1FU << 23 ? std::bit_cast<float>(moved | 0x7F800000)
                                          : std::bit_cast<float>(moved) * 0x1p112F;
  return bits >> 15 != 0 ? -size : size;
}

/// In the GPU's memory.
struct Strided {
  Type type;
  void* data;
  std::vector<int64_t> shape, strides;

  void require(size_t alignment) const;
  /// In row-major order. `as_tf32` rounds to 11 bits.
  std::vector<float> read(bool as_tf32 = false) const;
  void write(const std::vector<float>& values) const;
  Strided permuted(const std::vector<int>& order) const;
};

/// Adds `a`, of rows by depth, times `b`, of depth by columns, to `c`.
void multiply(const float* a, const float* b, float* c, int64_t rows, int64_t depth,
              int64_t columns);

}  // namespace stand_in
