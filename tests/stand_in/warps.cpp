// The instructions of a whole warp, after the manual of PTX. kernel.cuh declares them.
#include <array>

#include "threads.hpp"

namespace stand_in {
namespace {

template <class Lane>
Lane& lane_of(std::span<void* const> lanes, unsigned number) {
  REQUIRE(number < lanes.size());
  return *static_cast<Lane*>(lanes[number]);
}

struct Shuffle {
  uint64_t value, result;
  unsigned gap;
};

void shuffle(std::span<void* const> lanes) {
  for (unsigned lane = 0; lane < lanes.size(); ++lane) {
    auto& own = lane_of<Shuffle>(lanes, lane);
    own.result = lane_of<Shuffle>(lanes, lane ^ own.gap).value;
  }
}

struct MatrixLoad {
  unsigned* into;
  const uint16_t* line;
  bool transposes;
};

/// Lanes 8 * i to 8 * i + 7 point to the rows of matrix i. Each lane gets two neighbours from each.
void load_matrices(std::span<void* const> lanes) {
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = lane_of<MatrixLoad>(lanes, lane);
    REQUIRE(reinterpret_cast<uintptr_t>(own.line) % 16 == 0);
    for (unsigned i = 0; i < 4; ++i) {
      const auto at = [&](unsigned row, unsigned column) -> unsigned {
        if (own.transposes) std::swap(row, column);
        return lane_of<MatrixLoad>(lanes, 8 * i + row).line[column];
      };
      own.into[i] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

struct Fragments {
  float* sums;
  const unsigned* a;
  std::array<unsigned, 2> b;
};

/// TF32 reads the high 19 bits of a register, and the 16-bit types have a value in each half.
template <Type kType>
float value_in(unsigned bits, unsigned half) {
  if (kType == Type::Float) return std::bit_cast<float>(bits & 0xFFFFE000);
  const auto own = static_cast<uint16_t>(bits >> 16 * half);
  return kType == Type::Half ? from_half(own) : std::bit_cast<float>(unsigned{own} << 16);
}

/// C[16, 8] += A[16, K] * B[K, 8], where K is as many values as 8 registers hold.
template <Type kType>
void multiply_fragments(std::span<void* const> lanes) {
  constexpr size_t kHalves = kType == Type::Float ? 1 : 2, kDepth = 8 * kHalves;
  std::array<std::array<float, kDepth>, 16> a;
  std::array<std::array<float, 8>, kDepth> b;
  std::array<std::array<float, 8>, 16> c;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = lane_of<Fragments>(lanes, lane);
    for (unsigned i = 0; i < 4; ++i) {
      c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] = own.sums[i];
      for (unsigned half = 0; half < kHalves; ++half) {
        const size_t k = (lane % 4 + i / 2 * 4) * kHalves + half;
        a[lane / 4 + i % 2 * 8][k] = value_in<kType>(own.a[i], half);
        if (i % 2 == 0) b[k][lane / 4] = value_in<kType>(own.b[i / 2], half);
      }
    }
  }
  for (size_t row = 0; row < 16; ++row) {
    for (size_t k = 0; k < kDepth; ++k) {
      for (size_t column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (unsigned i = 0; i < 4; ++i)
      lane_of<Fragments>(lanes, lane).sums[i] = c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

template <Type kType>
void mma(Fragments own) {
  meet_warp(multiply_fragments<kType>, &own);
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

extern "C" {
uint64_t shuffle_bits(uint64_t value, unsigned gap) {
  Shuffle own{value, 0, gap};
  meet_warp(shuffle, &own);
  return own.result;
}

void ldmatrix(unsigned* into, const uint16_t* line, bool transposes) {
  MatrixLoad own{into, line, transposes};
  meet_warp(load_matrices, &own);
}

void mma_tf32(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  mma<Type::Float>({sums, a, {b0, b1}});
}
void mma_bf16(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  mma<Type::Brain>({sums, a, {b0, b1}});
}
void mma_f16(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  mma<Type::Half>({sums, a, {b0, b1}});
}
}
