// The JIT's vector IR: an expression as straight-line SSA code on float32 vectors, which is the
// body of a loop over rows and columns. vector_ir.cpp builds it, x86_codegen.cpp turns it into
// machine code, and jit_driver.cpp calls that.
#pragma once

#include <algorithm>

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct VectorIr {
  /// A 2-D array that the loop reads or writes.
  struct Array {
    /// Product is the result of the kernel whose epilogue this is. Drawn is random numbers, which
    /// the driver generates before the loop from the counters in `view`. ColumnSums are added to
    /// element by element. RowSums gets one vector of partial sums for each row, and OverflowCount
    /// one vector for the whole block.
    enum Kind : uint8_t { Product, Source, Drawn, Target, ColumnSums, RowSums, OverflowCount };
    Kind kind;
    DType dtype;
    const ir::View* view;
    int reduction = -1;             // Its index among the expression's reductions.
    bool streamed = false;          // It gets non-temporal stores, and must be aligned.
    const ir::View* key = nullptr;  // The random key, for Drawn.
    bool stays = false;  // It is the same in every row, and the inner loop runs down columns.
  };

  /// Comparisons give masks, which only Keep, Blend and Count accept. As on x86, Min and Max return
  /// their second operand if either is NaN. The order matters, since code tests for ranges.
  enum Code : uint8_t {
    Constant,  // `number` is its bits.
    Scalar,    // `number` is its index in `scalars`.
    Load,      // `number` is an index into `arrays`, as it is from Sum on.
    Copy,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    MulAdd,
    Scale,  // a * 2^b. Only with 16 lanes.
    Sqrt,
    Floor,
    Ceil,
    ToHalf,      // Rounds to the nearest fp16, and stays a float32.
    ToBfloat16,  // The same for bf16, by the AVX512-BF16 instruction, which flushes denormals.
    And,
    Or,
    Xor,
    Equal,
    Less,
    LessEqual,
    NotLess,
    Unordered,
    Keep,      // (value, mask): mask ? value : 0.
    Blend,     // (a, b, mask): mask ? b : a.
    AddWords,  // On the lanes' bits, as 32-bit integers.
    SubWords,
    ShiftLeft,  // By `number` bits.
    ShiftRight,
    Sum,
    SumSquares,
    Count,  // Counts a mask's set lanes, in 32-bit integers.
    Store,
    RoundAndStore,  // ToBfloat16 and Store in one.
  };
  /// One instruction. Its operands are the indices of earlier lines.
  struct Line {
    Code code;
    std::array<int, 3> operands{-1, -1, -1};
    uint32_t number = 0;
    bool operator==(const Line&) const = default;
  };

  int64_t lanes;  // 8 for AVX2, or 16 for AVX-512.
  std::vector<Array> arrays;
  std::vector<const ir::View*> scalars;
  std::vector<Line> lines;  // Stores come last, so any line before them may read memory.
  bool prefetches = false;  // Whether the loop prefetches its large arrays.
  bool has_tails = false;   // Whether a row may end in a partial, masked vector.

  bool by_columns() const { return std::ranges::any_of(arrays, &Array::stays); }
};

/// Empty if the expression has an operation or a type that the IR lacks. Each element gets the same
/// value as from the tile program, except that a NaN may have other bits.
std::optional<VectorIr> to_vector_ir(const KernelSpec& spec, int64_t lanes);

/// The loop's pointer into one array: the next row's address, and the row stride in bytes.
struct Cursor {
  const void* data;
  int64_t step;
  int64_t lead = 0;  // The prefetch distance in bytes.
};

// The generated code follows System V's calling convention on every system.
#if defined(__x86_64__)
#define ONNXGRAD_SYSTEM_V __attribute__((sysv_abi))
#else
#define ONNXGRAD_SYSTEM_V
#endif

struct X86Code {
  /// Runs one block, with a cursor for each array, and clobbers the cursors. `columns` must be
  /// whole vectors unless the code has tails. `scalars` holds one broadcast vector for each scalar.
  void(ONNXGRAD_SYSTEM_V* run)(Cursor* cursors, int64_t rows, int64_t columns,
                               const float* scalars) = nullptr;
  std::shared_ptr<void> owner;  // Keeps the executable memory alive.
  int64_t columns_at_once = 0;  // In one iteration of the unrolled loop.
};

/// `run` is null if there are too few registers, if AVX2 would need a masked tail of elements
/// smaller than 32 bits, or if the system gives no executable memory.
X86Code generate_x86(const VectorIr& code);

}  // namespace onnxgrad::cpu
