// Arguments, addresses, and what the threads of a block do together.

/// A kernel's one argument. Sizes are among its words, so one kernel serves all shapes.
struct Words {
  Int64 at[kWords];
};

#define INFINITE __uint_as_float(0x7F800000)

struct Divisor {
  Index size;
  Int64 inverse;  // A multiplier, and in the low byte a shift.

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

/// `axes` has the outermost stride, and then for each other axis its stride and its Divisor.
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

  DEVICE Stored& raw(Index index) const { return reinterpret_cast<Stored*>(address)[index]; }
  DEVICE Lane operator[](Index index) const { return Type::read(raw(index)); }
  DEVICE void set(Index index, Lane value) const { raw(index) = Type::write(value); }
  template <int kCount>
  DEVICE Pack<Stored, kCount>& pack(Index index) const {
    return reinterpret_cast<Pack<Stored, kCount>&>(raw(index));
  }
  DEVICE Array from(Index index) const { return {address + Int64(index) * Int64(sizeof(Stored))}; }
};

DEVICE Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
/// For kernels whose threads along x share a row.
DEVICE Index row_number() { return Index(blockIdx.x) * blockDim.y + threadIdx.y; }

DEVICE Index clamped(Int64 index, Index length) {
  return Index(Clamp<Int64>(index, 0, length - 1));
}

/// Combines the values of the threads along one axis of the block, in a fixed order, and gives all
/// of them the result. Every thread of the block must call it. Its sizes are powers of two.
template <bool kAlongX, class T, T (*kCombine)(T, T)>
DEVICE T across(T value) {
  __shared__ T values[256];
  const unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned place = kAlongX ? threadIdx.x : threadIdx.y, step = kAlongX ? 1 : blockDim.x;
  values[own] = value;
  __syncthreads();
  for (unsigned half = (kAlongX ? blockDim.x : blockDim.y) / 2; half > 0; half /= 2) {
    if (place < half) values[own] = kCombine(values[own], values[own + half * step]);
    __syncthreads();
  }
  value = values[own - place * step];
  __syncthreads();
  return value;
}
