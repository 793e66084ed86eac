// Kernel arguments, index arithmetic, vector loads and stores, and block-wide reductions.

/// Sizes are among a kernel's words, so one kernel serves all shapes.
struct Words {
  Int64 at[kWords];
};

/// A kernel's one argument. One launch may do several jobs, one for each blockIdx.z.
struct Jobs {
  Words at[kJobs];
};

#define INFINITE __uint_as_float(0x7F800000)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

#ifdef __CUDA_ARCH__
DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char block_memory[];
  return block_memory;
}
#endif

struct Divisor {
  Index size;
  Int64 inverse;  // multiplier << 8 | shift, as in Inverse of source.hpp.

  /// Returns the remainder, and leaves the quotient in `x`.
  DEVICE Index split(Index& x) const {
    const Index whole = x;
    if constexpr (sizeof(Index) == 4) {
      x = Index((__umulhi(unsigned(x), unsigned(inverse >> 8)) + unsigned(x)) >> (inverse & 63));
    } else {
      x /= size;
    }
    return whole - x * size;
  }
};

/// Maps a row-major index to a strided offset. `axes` has the outermost stride, and then for each
/// other axis its stride and its Divisor.
template <int kRank>
DEVICE Index offset_of(const Int64* axes, Index index) {
  if constexpr (kRank == 1) {
    return index * Index(axes[0]);
  } else {
    const Int64* last = axes + 3 * kRank - 5;
    const Index own = Divisor{Index(last[1]), last[2]}.split(index) * Index(last[0]);
    return own + offset_of<kRank - 1>(axes, index);
  }
}

template <class Stored, int kCount>
struct alignas(kCount * sizeof(Stored) < 16 ? kCount * sizeof(Stored) : 16) Pack {
  Stored at[kCount];
};

template <class Type>
struct Array {
  using Lane = typename Type::Lane;
  using Stored = typename Type::Stored;
  Int64 address;

  DEVICE Stored& raw(Index index) const {
    return static_cast<Stored*>(__cvta_global_to_generic(address))[index];
  }
  DEVICE Lane operator[](Index index) const { return Type::read(raw(index)); }
  /// Returns the value as it was rounded for storing.
  DEVICE Lane set(Index index, Lane value) const {
    return Type::read(raw(index) = Type::write(value));
  }
  template <int kCount>
  DEVICE Pack<Stored, kCount>& pack(Index index) const {
    return reinterpret_cast<Pack<Stored, kCount>&>(raw(index));
  }

  // Small elements are moved in words of 32 bits, from which one instruction can take each.
  static constexpr int kInWord = sizeof(Stored) < 4 ? 4 / sizeof(Stored) : 0;
  template <int kCount>
  DEVICE Pack<unsigned, kCount / kInWord>& words(Index index) const {
    return reinterpret_cast<Pack<unsigned, kCount / kInWord>&>(raw(index));
  }

  static DEVICE Lane part_of(unsigned word, int place) {
    if constexpr (kIsBrain<Type>)
      return __uint_as_float(place == 0 ? word << 16 : word & 0xFFFF0000);
    return Type::read(Stored(word >> 8 * sizeof(Stored) * place));
  }

  /// A vector load of kCount values, or zeros unless `is_there`.
  template <int kCount>
  DEVICE Pack<Lane, kCount> lanes(Index index, bool is_there = true) const {
    Pack<Lane, kCount> all;
    if constexpr (kInWord > 0 && kCount >= kInWord) {
      Pack<unsigned, kCount / kInWord> stored{};
      if (is_there) stored = words<kCount>(index);
      UNROLLED(j, kCount) all.at[j] = part_of(stored.at[j / kInWord], j % kInWord);
    } else {
      Pack<Stored, kCount> stored{};
      if (is_there) stored = pack<kCount>(index);
      UNROLLED(j, kCount) all.at[j] = Type::read(stored.at[j]);
    }
    return all;
  }
  template <int kCount>
  DEVICE void set_lanes(Index index, const Pack<Lane, kCount>& all) const {
    if constexpr (kIsBrain<Type> && kCount >= 2) {
      Pack<unsigned, kCount / 2> stored;
      UNROLLED(j, kCount / 2) stored.at[j] = Brain::write_two(all.at[2 * j], all.at[2 * j + 1]);
      words<kCount>(index) = stored;
    } else {
      Pack<Stored, kCount> stored;
      UNROLLED(j, kCount) stored.at[j] = Type::write(all.at[j]);
      pack<kCount>(index) = stored;
    }
  }
  DEVICE Array from(Index index) const { return {address + Int64(index) * Int64(sizeof(Stored))}; }
};

DEVICE Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
/// For kernels whose threads along x share a row.
DEVICE Index row_number() { return Index(blockIdx.x) * blockDim.y + threadIdx.y; }

DEVICE Index clamped(Int64 index, Index length) {
  return Index(Clamp<Int64>(index, 0, length - 1));
}

/// Butterfly reduction within a warp, over the XOR masks first, 2 * first, ... below `end`.
template <class T, T (*kCombine)(T, T), int kCount>
DEVICE void across_lanes(T (&values)[kCount], unsigned first, unsigned end) {
  for (unsigned gap = first; gap < end; gap *= 2) {
    UNROLLED(j, kCount) values[j] = kCombine(values[j], __shfl_xor_sync(~0U, values[j], gap));
  }
}

template <class T, int kCount>
DEVICE T* room_for_threads() {
  __shared__ T room[kCount * 256];
  return room;
}

/// All-reduce along x or y of the block, in a fixed order. Every thread of the block must call it,
/// and the block's sizes must be powers of two.
template <bool kAlongX, class T, T (*kCombine)(T, T), int kCount>
DEVICE void across(T (&values)[kCount]) {
  const unsigned first = kAlongX ? 1 : blockDim.x, end = blockDim.x * (kAlongX ? 1 : blockDim.y);
  across_lanes<T, kCombine>(values, first, Min(end, 32U));
  const unsigned gap = Max(first, 32U);
  if (gap >= end) return;
  constexpr int kAtOnce = kCount < 4 ? kCount : 4;
  T* const room = room_for_threads<T, kAtOnce>();
  const unsigned own = threadIdx.y * blockDim.x + threadIdx.x, leader = own & ~(end - gap);
  UNROLLED(turn, kCount / kAtOnce) {
    T* const some = values + turn * kAtOnce;
    UNROLLED(j, kAtOnce) room[j * 256 + own] = some[j];
    __syncthreads();
    UNROLLED(j, kAtOnce) some[j] = room[j * 256 + leader];
#pragma unroll 1
    for (unsigned other = gap; other < end; other += gap) {
      UNROLLED(j, kAtOnce) some[j] = kCombine(some[j], room[j * 256 + leader + other]);
    }
    __syncthreads();
  }
}

/// Whether this block is the last along y to get here. That one sees all that the others have
/// stored, as in the CUDA guide's example of memory fences, and the counter is then back at zero.
template <class Counters>
DEVICE bool is_last_part(Counters counters) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    is_last = atomicInc(reinterpret_cast<unsigned*>(&counters.raw(blockIdx.x)), gridDim.y - 1) ==
              gridDim.y - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

/// Replaces `totals` by this thread's share of the partial results, which lie `pitch` apart.
template <bool kAlongX, class T, T (*kCombine)(T, T), int kCount, class Partials>
DEVICE void combine_parts(T (&totals)[kCount], T neutral, Partials partials, Index pitch,
                          bool is_live) {
  const Index end = is_live ? gridDim.y : 0, step = kAlongX ? blockDim.x : blockDim.y;
  UNROLLED(j, kCount) totals[j] = neutral;
#pragma unroll 8
  for (Index part = kAlongX ? threadIdx.x : threadIdx.y; part < end; part += step) {
    const auto some = partials.template lanes<kCount>(part * pitch);
    UNROLLED(j, kCount) totals[j] = kCombine(totals[j], some.at[j]);
  }
}

template <class T, T (*kCombine)(T, T)>
DEVICE T across_row(T value) {
  T values[] = {value};
  across<true, T, kCombine>(values);
  return values[0];
}

/// Each block of 32x8 threads transposes a 32x32 tile through shared memory. The source is
/// row-major, and the target column-major.
template <class Source, class Target>
DEVICE void transpose(Source source, Index source_pitch, Target target, Index target_pitch,
                      Index first_row, Index rows, Index first_column, Index columns) {
  __shared__ typename Source::Lane square[32][33];
  UNROLLED(turn, 4) {
    const Index y = threadIdx.y + 8 * turn, row = first_row + y,
                column = first_column + threadIdx.x;
    if (row < rows && column < columns)
      square[y][threadIdx.x] = source[row * source_pitch + column];
  }
  __syncthreads();
  UNROLLED(turn, 4) {
    const Index y = threadIdx.y + 8 * turn, row = first_row + threadIdx.x,
                column = first_column + y;
    if (row < rows && column < columns)
      target.set(column * target_pitch + row, square[threadIdx.x][y]);
  }
}
