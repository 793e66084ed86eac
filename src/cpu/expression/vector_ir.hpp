// An expression as straight-line code on vectors of floats, and that as a loop of machine code.
#pragma once

#include <algorithm>

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct VectorIr {
  /// Memory that the loop walks, in rows.
  struct Array {
    /// Drawn is random numbers, which are made ahead of the loop from the counters in `view`.
    /// RowSums gets one vector of partial sums for each row, and a Tally one for all.
    enum Kind : uint8_t { Product, Source, Drawn, Target, ColumnSums, RowSums, OverflowCount };
    Kind kind;
    DType dtype;
    const ir::View* view;
    int reduction = -1;             // Which of the expression's it is.
    bool streamed = false;          // It is written past the caches, and must be aligned.
    const ir::View* key = nullptr;  // Of what is drawn.
    bool stays = false;  // The inner loop runs down columns, and this is the same in each row.
  };

  /// Comparisons give masks, which only Keep, Blend and Count take. Min and Max give their second
  /// operand for a NaN.
  enum Code : uint8_t {
    Constant,  // `number` is its bits.
    Scalar,    // `number` is its place in `scalars`.
    Load,      // `number` is an array, as for the last five.
    Copy,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    MulAdd,
    Scale,  // By a power of two. Only with 16 lanes.
    Sqrt,
    Floor,
    Ceil,
    ToHalf,      // To the nearest float16.
    ToBfloat16,  // By the instruction of AVX512-BF16, which flushes denormals.
    And,
    Or,
    Xor,
    Equal,
    Less,
    LessEqual,
    NotLess,
    Unordered,
    Keep,   // (value, mask): zero elsewhere.
    Blend,  // (if not, if so, mask)
    AddWords,
    SubWords,
    ShiftLeft,  // By `number` bits.
    ShiftRight,
    Sum,
    SumSquares,
    Count,  // Of a mask, in 32-bit integers.
    Store,
    RoundAndStore,  // As ToBfloat16.
  };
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
  bool prefetches = false;  // Whether the loop asks for the lines of its large arrays.
  bool has_tails = false;   // Whether a row may end within a vector.

  bool by_columns() const { return std::ranges::any_of(arrays, &Array::stays); }
};

/// Nothing if the expression has an operation or a type that such code lacks. Each element gets the
/// number that the interpreter gives it, but a NaN may have other bits.
std::optional<VectorIr> to_vector_ir(const KernelSpec& spec, int64_t lanes);

/// Where an array's next row is, and the bytes from one row to another.
struct Cursor {
  const void* data;
  int64_t step;
  int64_t lead = 0;  // The bytes from an element to the one that is fetched meanwhile.
};

struct X86Code {
  /// `columns` is whole vectors unless it has tails, and `scalars` has one for each. The cursors
  /// are used up.
  void (*run)(Cursor* cursors, int64_t rows, int64_t columns, const float* scalars) = nullptr;
  std::shared_ptr<void> owner;
  int64_t columns_at_once = 0;
};

/// Empty if the registers are too few, if AVX2 would need a part of a narrow vector, or if the
/// system gives no memory that can be run.
X86Code generate_x86(const VectorIr& code);

}  // namespace onnxgrad::cpu
