// The inner loops, compiled once for each instruction set. All else on the CPU is plain C++.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cpu/expression/register_program.hpp"
#include "cpu/prefetch.hpp"
#include "onnxgrad/dtype.hpp"

namespace onnxgrad::cpu {

enum class Isa : uint8_t { Portable, Neon, Avx2, Avx512, Amx };

/// No instruction set has more floats in a vector.
constexpr int64_t kMostLanes = 16;

struct Block {
  int64_t rows, columns, row_stride, column_stride;

  /// As one row, if each row goes on where the last one ends.
  Block joined() const {
    return row_stride == columns * column_stride ? Block{1, rows * columns, 0, column_stride}
                                                 : *this;
  }
};

using TileFunction = void (*)(void* result, const Argument* operands, size_t count);
/// Combines gapless `values` into `totals`, whose strides `block` gives. Along columns, that is 0
/// or 1.
using Accumulate = void (*)(void* totals, const void* values, const Block& block);

/// Unless they are null, a matrix's element lies at the sum of its row's and its depth's entries.
struct Places {
  const int32_t *rows = nullptr, *depths = nullptr;
};

/// `c = a * b`, or `c += a * b`. Whole vectors of `b` are read, and of `c` written.
struct MicrokernelArgs {
  int64_t m, n, k;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t ldb;  // 0 if packed: in gapless panels of `panel_columns`, the last maybe narrower.
  float* c;
  int64_t ldc;
  bool accumulate;
  Prefetcher* prefetcher = nullptr;  // It is spread over the whole product.
  Places a_places{};    // In place of its strides. On AMX, only one for each step of depth.
  int64_t b_depth = 0;  // Of those panels, if they are deeper than the product.
};

/// `c += a * b` for a few rows of `a`, which has no gaps. Whole vectors of `c` are written.
struct SmallMArgs {
  int64_t m, n, k;
  const float* a;
  DType dtype, rounding;  // Of `b`: float32, maybe rounded, or one of 16 bits.
  const void* b;
  int64_t ldb;
  bool is_transposed;  // Its columns have no gaps, and not its rows.
  float* c;
  int64_t ldc;
};

/// Intel's matrix unit multiplies tiles of 16 lines by 32 bfloat16 of depth. An element has one
/// term, or three that add up to a float32. Both operands are padded with zeros to whole steps of
/// depth, and each step has its terms one after another.
struct Amx {
  static constexpr int64_t kSide = 16, kDepth = 32;
  /// From float32, or bfloat16 for one term, with one stride of 1.
  using Pack = void (*)(DType, const void* source, const Block&, int terms, float* packed,
                        int64_t pitch);

  Pack pack_left;   // Into rows that are `pitch` apart. It may write up to a multiple of 16.
  Pack pack_right;  // Into panels of 16 columns that are `pitch` apart.
  void (*multiply)(const MicrokernelArgs&, int terms);  // Null without the unit.
};

/// A line of the source that a line of the window reads.
struct SourceLine {
  const float* values;
  int64_t offset;  // Of its first element in the source.
  int64_t first_tap;
};

/// Evenly spaced positions of a line, and taps that lie as far apart. So from position `p`, tooth
/// `t` sees element `p + t` of a sequence. Offsets and pitches count floats.
struct DepthwiseRow {
  static constexpr std::array<int64_t, 5> kSizes{7, 5, 3, 2, 1};
  int64_t row_taps, first_tap, tap_step;
  int64_t positions, result_offset, result_pitch;
  int64_t source_offset, source_pitch;
  int64_t first, end;  // The elements of the sequence that lie inside the source.
  bool adds;           // An earlier comb has written these positions.
};

/// The lines that a comb goes over.
struct DepthwiseLines {
  std::span<const SourceLine> lines;
  int64_t channels;
  int64_t tap_pitch;       // Between the taps' weights.
  Prefetcher* prefetcher;  // Its units are the elements of the result.
};

/// What one tap of a window sees from the first of some evenly spaced positions.
struct TapSource {
  const float* source;
  const uint8_t* winners;  // For MaxPoolGrad: the taps that held the maxima there.
  int64_t number;
};

/// Evenly spaced positions that all see the same taps.
struct PixelRun {
  const TapSource* taps;
  int64_t tap_count, positions, channels, source_pitch, result_pitch;
  Prefetcher* prefetcher;  // Its units are the elements of the result.
};

/// Groups of `size` channels and as many filters, which is a power of two. Each has `size`
/// pairings. With `near = pairing % lanes` and `far = pairing - near`, a pairing's weight number
/// `i` leads from channel `i ^ far` of the source to `i ^ near` of the result.
struct Groups {
  int64_t size, taps;

  /// Of the vector of weights from number `first` on.
  int64_t place(int64_t lanes, int64_t first, int64_t tap, int64_t pairing) const {
    return first * taps * size + (tap * size + pairing) * lanes;
  }
};

/// In two terms, since a large first one would swallow the second.
struct LogSumExp {
  float largest, rest;
};

/// Rows that lie `pitch` apart. Absent ones are null, with a pitch of 0.
template <class T>
struct Lines {
  T* first = nullptr;
  int64_t pitch = 0;

  T* operator[](int64_t row) const { return first + row * pitch; }
};

/// What turns some queries' products with the keys into their shares of the values.
struct Scores {
  static constexpr int64_t kMostRows = 16;
  int64_t rows, keys;
  float scale, fill;
  bool zero_if_undefined;
  float ratio;  // A share is dropped if its drawn number is below this.
  Lines<const float> visible, bias, drawn{};
  // Both are padded to whole vectors. The first has the products, and gets the shares. The second
  // has the gradient of the shares, and gets that of the products.
  Lines<float> probabilities{}, score_gradients{};
  bool narrows = false;              // They get bfloat16, padded with zeros to a multiple of 32.
  Lines<float> for_bias{};           // It gets the gradient of the bias.
  Prefetcher* prefetcher = nullptr;  // Its units are rows.
};

struct CellRow {
  int64_t size;
  const float* gates;      // Forward: from the input. Backward: activated.
  float* new_gates;        // Forward: activated. Backward: their gradient. May be `gates`.
  const float* recurrent;  // What the product with the recurrence gave.
  const float* previous_cell;
};

struct CellFunctions {
  void (*forward)(const CellRow&, float* cell, float* hidden);
  /// `cell_gradient` becomes that of the previous cell.
  void (*backward)(const CellRow&, const float* cell, const float* hidden_gradient,
                   float* cell_gradient);
};

/// Between a line or a square of pixels, and their rows in 6 or 36 planes that lie `stride` apart.
/// Each reads and writes `count` channels, in whole vectors.
struct WinogradTransforms {
  using ToPlanes = void (*)(const float* const* pixels, int64_t count, float* planes,
                            int64_t stride);
  using FromPlanes = void (*)(const float* planes, int64_t stride, int64_t count,
                              float* const* pixels);
  ToPlanes from_image, from_weight, from_gradient;  // Of 6, 3 and 4 pixels a side.
  FromPlanes to_result, to_weight;                  // Of 4 and 3.
};

struct Simd {
  const char* name;
  int64_t lanes, panel_columns;
  bool has_jit, converts_bfloat16;

  int64_t padded(int64_t count) const { return (count + lanes - 1) & -lanes; }
  void (*multiply)(const MicrokernelArgs&);
  /// The same where each element of `a` and `b` is a pair of bfloat16, neighbours in depth. Null
  /// unless the CPU has an instruction for it.
  void (*multiply_pairs)(const MicrokernelArgs&);
  /// As `load_block`, but two rows become one of such pairs.
  void (*load_pairs)(DType, const void* source, const Block&, float* pairs, int64_t pitch);
  void (*small_m_gemm)(const SmallMArgs&);
  /// Does nothing but multiply and add, and returns how often.
  double (*multiply_in_registers)(int64_t rounds);
  Amx amx;
  std::array<WinogradTransforms, 2> winograd;  // Of lines, and of squares.

  void (*load_block)(DType, const void* source, const Block&, float* values, int64_t pitch);
  void (*store_run)(const float* values, int64_t count, DType, void* target);
  /// Rounds floats to float16 or bfloat16 where they are. Undefined leaves them.
  void (*round_run)(float* values, int64_t count, DType);

  RunRegisterProgram run_register_program;
  std::array<bool, std::size(ir::kScalarOps)> has_instruction;  // For the others, plain C++ serves.
  TileFunction power, random;
  /// Random numbers for a block of counters from `first` on. It writes whole vectors, in gapless
  /// rows.
  void (*draw)(uint64_t key, int64_t first, const Block&, float* uniform);
  Accumulate sum_floats, max_floats, min_floats, sum_doubles;
  Accumulate sum_widened, sum_widened_squares;  // Of floats, into doubles.

  /// `result` may be `row`, or null. Only the logarithm returns anything.
  LogSumExp (*softmax)(const float* row, int64_t count, bool logarithm, float* result);
  void (*masked_softmax)(const Scores&);
  /// A number of keys after which the first row's masks leave all others a share of exactly zero.
  int64_t (*reach)(const Scores&);
  std::array<CellFunctions, 2> cells;  // For each ir::CellKind.

  void (*depthwise)(const DepthwiseLines&, const DepthwiseRow&, const float* weights,
                    float* result);
  /// Adds each tap's products with `gradient` to `totals`, which lie as weights do.
  void (*depthwise_weight_gradient)(const DepthwiseLines&, const DepthwiseRow&,
                                    const float* gradient, float* totals);
  /// As those two, within groups.
  void (*grouped_conv)(const PixelRun&, const Groups&, const float* weights, float* result);
  void (*grouped_weight_gradient)(const PixelRun&, const Groups&, const float* gradient,
                                  float* totals);
  void (*max_pool)(const PixelRun&, float* result, uint8_t* winners);
  void (*max_pool_gradient)(const PixelRun&, float* result);
};

/// The instruction sets that this CPU runs, the best last.
std::vector<Isa> available_isas();
const Simd& simd_for(Isa isa);
const Simd& default_simd();

}  // namespace onnxgrad::cpu
