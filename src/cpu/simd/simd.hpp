// The CPU's vectorized inner loops, as a table of function pointers (Simd) and their arguments. The
// files in this folder are compiled once for each instruction set, with Google's Highway, and one
// table is chosen at run time. Blocking, threading and everything else in src/cpu is plain C++ that
// calls through the table. Strides and pitches count elements, unless a comment says bytes.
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

/// The shape and strides of a 2-D array.
struct Block {
  int64_t rows, columns, row_stride, column_stride;

  /// The same elements as a single row, if each row starts where the one before it ends.
  Block joined() const {
    return row_stride == columns * column_stride ? Block{1, rows * columns, 0, column_stride}
                                                 : *this;
  }
};

/// An elementwise operation over the `count` elements of one tile of an expression.
using TileFunction = void (*)(void* result, const Argument* operands, size_t count);
/// Reduces the contiguous values[rows, columns] into `totals`, whose strides `block` gives. A
/// stride of 0 reduces along that axis. The column stride must be 0 or 1.
using Accumulate = void (*)(void* totals, const void* values, const Block& block);

/// Offset tables for indirect addressing: A[i, k] is at a[rows[i] + depths[k]]. A convolution uses
/// them to read its patches without im2col. They are null if A has plain strides.
struct OffsetTables {
  const int32_t *rows = nullptr, *depths = nullptr;
};

/// C[M, N] = A[M, K] * B[K, N], or += with `accumulate`. Rows of B are read, and rows of C written,
/// in whole vectors, so both must be padded.
struct MicrokernelArgs {
  int64_t m, n, k;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  // 0 if B is packed into contiguous panels [K, panel_columns], of which the last may be narrower.
  // On AMX, B is always packed, and this is the distance between its panels.
  int64_t ldb;
  float* c;
  int64_t ldc;
  bool accumulate;
  Prefetcher* prefetcher = nullptr;  // Its prefetches are spread over the whole GEMM.
  // Replaces A's strides. AMX takes only `depths`, with one entry for each K step of 32.
  OffsetTables a_places{};
  // The K with which B's panels were packed, if that is larger than `k`.
  int64_t b_depth = 0;
};

/// C[M, N] += A[M, K] * B[K, N] for a small M. A is contiguous, and B is read in place, unpacked.
/// Rows of C are written in whole vectors.
struct SmallMArgs {
  int64_t m, n, k;
  const float* a;
  // B is stored as bf16, fp16 or float32. A float32 is rounded to `rounding`, if that is set.
  DType dtype, rounding;
  const void* b;
  int64_t ldb;
  bool is_transposed;  // B is stored as [N, K], so its columns are contiguous.
  float* c;
  int64_t ldc;
};

constexpr int64_t kLargestNibbleBlock = 128;

/// `count` rows of 4-bit weights, each with `blocks` blocks of `block` codes. Rows lie `pitch`
/// blocks apart.
struct Nibbles {
  const uint8_t* codes;
  const float *scales, *zeros;
  int64_t zero_stride;  // 1, or 0 if all blocks have one zero point.
  int64_t count, pitch, blocks, block;
};

/// GEMM on Intel's Advanced Matrix Extensions, whose tiles hold 16 rows of 32 bf16 along K. Each
/// element is packed as one bf16 "term", or as three that add up to a float32 (bf16x3). Both
/// operands are zero-padded to whole K steps of 32, and each step holds its terms one after
/// another.
struct Amx {
  static constexpr int64_t kSide = 16, kDepth = 32;
  /// The source is float32, or bf16 if there is one term. One of the block's strides must be 1.
  using Pack = void (*)(DType, const void* source, const Block&, int terms, float* packed,
                        int64_t pitch);

  // Packs A[M, K] into rows that are `pitch` apart. It may write M rounded up to 16 rows.
  Pack pack_a;
  // Packs B[K, N] into panels of 16 columns that are `pitch` apart.
  Pack pack_b;
  void (*multiply)(const MicrokernelArgs&, int terms);  // Null without AMX.
};

/// One row of the input image, which one row of the convolution window reads.
struct SourceLine {
  const float* values;
  int64_t offset;     // Of its first element in the source.
  int64_t first_tap;  // The number of the first tap in that row of the window.
};

/// One row pass of a depthwise convolution: evenly spaced output positions along an image row, and
/// `row_taps` taps that lie one stride apart in the input. With x[i] as the input pixel at
/// source_offset + i * source_pitch, each channel gets y[p] += sum over t of w[t] * x[p + t]. So
/// one load of x serves all taps. A wide or strided window takes several passes. Offsets and
/// pitches count floats.
struct DepthwiseRow {
  static constexpr std::array<int64_t, 5> kSizes{7, 5, 3, 2, 1};  // The values of `row_taps`.
  int64_t row_taps, first_tap, tap_step;
  int64_t positions, result_offset, result_pitch;
  int64_t source_offset, source_pitch;
  int64_t first, end;  // x[i] is inside the image for i in [first, end), and else padding.
  bool adds;           // An earlier pass has written these positions, so this one adds to them.
};

/// The input rows that a row pass sums over, one for each row of the window.
struct DepthwiseLines {
  std::span<const SourceLine> lines;
  int64_t channels;
  int64_t tap_pitch;       // From the weights of one tap to those of the next.
  Prefetcher* prefetcher;  // It is advanced by one for each element of the result.
};

/// One tap of a window: the input pixel that it reads for the first position of a PixelRun.
struct TapSource {
  const float* source;
  const uint8_t* winners;  // For MaxPoolGrad: the argmax, as a tap number, at that pixel.
  int64_t number;          // The tap's index in the window.
};

/// Evenly spaced output pixels of an NHWC image, for which the same taps fall inside the input.
struct PixelRun {
  const TapSource* taps;
  int64_t tap_count, positions, channels, source_pitch, result_pitch;
  Prefetcher* prefetcher;  // It is advanced by one for each element of the result.
};

/// The weight layout of a convolution whose groups have `size` channels and as many filters, where
/// `size` is a power of two. It runs as `size` depthwise convolutions, called pairings: pairing p
/// connects input channel c to output channel c ^ p. For a size of 2, pairing 0 is 0->0 and 1->1,
/// and pairing 1 is 0->1 and 1->0. The high bits of p (far = p - p % lanes) pick the input vector
/// to load. Its low bits (near = p % lanes) permute the lanes once, after the taps are summed. So
/// the pairing's weight i connects input channel i ^ far to output channel i ^ near.
struct Groups {
  int64_t size, taps;

  /// The offset of the vector of weights that starts at i = `first`. The layout is
  /// [channels / lanes, taps, pairings, lanes].
  int64_t place(int64_t lanes, int64_t first, int64_t tap, int64_t pairing) const {
    return first * taps * size + (tap * size + pairing) * lanes;
  }
};

/// log(sum(exp(x))) = largest + rest. The terms are kept apart, since adding a large maximum would
/// round the rest away.
struct LogSumExp {
  float largest, rest;
};

/// A matrix with a row stride of `pitch`. An absent one is null, with a pitch of 0.
template <class T>
struct Lines {
  T* first = nullptr;
  int64_t pitch = 0;

  T* operator[](int64_t row) const { return first + row * pitch; }
};

/// The arguments of attention's softmax, for a block [rows, keys] of queries by keys. With
/// S = Q K^T:
///   P = softmax((visible ? scale * S : fill) + bias), followed by dropout.
/// The backward pass computes P again, and also turns its gradient into that of S.
struct Scores {
  static constexpr int64_t kMostRows = 16;
  int64_t rows, keys;
  float scale, fill;
  bool zero_if_undefined;  // A row whose scores are all minus infinity gives zeros, not NaN.
  float ratio;  // Dropout zeroes a probability whose random number in `drawn` is below this.
  Lines<const float> visible, bias, drawn{};
  // Both are updated in place, and their rows are padded to whole vectors. The first holds S and
  // gets P after dropout. The second holds the gradient of that and gets the gradient of S. It is
  // absent in the forward pass.
  Lines<float> probabilities{}, score_gradients{};
  // Whether those two are written as bf16, with rows zero-padded to a multiple of 32.
  bool narrows = false;
  Lines<float> for_bias{};           // If present, it gets the gradient of the bias.
  Prefetcher* prefetcher = nullptr;  // It is advanced by one for each row.
};

/// One sample of an LSTM or GRU at one time step. Gates are [4, size], in the order of ir::gate.
struct CellRow {
  int64_t size;        // The hidden size.
  const float* gates;  // Forward: the input's projection. Backward: the activated gates.
  float* new_gates;    // Forward: activated gates. Backward: their gradient. May be `gates`.
  // The result of the GEMM with the recurrent weight. Forward: the previous hidden state's part of
  // the gates. Backward: the next time step's part of the hidden state's gradient.
  const float* recurrent;
  const float* previous_cell;
};

struct CellFunctions {
  void (*forward)(const CellRow&, float* cell, float* hidden);
  /// `cell_gradient` becomes that of the previous cell.
  void (*backward)(const CellRow&, const float* cell, const float* hidden_gradient,
                   float* cell_gradient);
};

/// Winograd's transforms for one tile, in 1-D or 2-D. On one side are pointers to the tile's
/// pixels. On the other is one row in each of 6 or 36 planes, which lie `stride` apart: a plane is
/// the matrix for one point of the transformed tile. Each reads and writes `count` channels, in
/// whole vectors.
struct WinogradTransforms {
  using ToPlanes = void (*)(const void* const* pixels, bool are_bf16, int64_t count, float* planes,
                            int64_t stride);
  using FromPlanes = void (*)(const float* planes, int64_t stride, int64_t count,
                              float* const* pixels);
  ToPlanes from_image, from_weight, from_gradient;  // Of 6, 3 and 4 pixels a side.
  FromPlanes to_result, to_weight;                  // To 4 and 3 pixels a side.
};

/// The inner loops of one instruction set.
struct Simd {
  const char* name;
  int64_t lanes, panel_columns;     // Floats in a vector, and the microkernel's NR.
  bool has_jit, converts_bfloat16;  // The latter means that the CPU has AVX512-BF16.

  int64_t padded(int64_t count) const { return (count + lanes - 1) & -lanes; }
  /// The float32 GEMM microkernel.
  void (*multiply)(const MicrokernelArgs&);
  /// The same where each 32-bit element of A and B is a pair of bf16 that are adjacent along K.
  /// Null unless the CPU has a bf16 dot product instruction.
  void (*multiply_pairs)(const MicrokernelArgs&);
  /// Like `load_block`, but interleaves every two rows into one row of such bf16 pairs.
  void (*load_pairs)(DType, const void* source, const Block&, float* pairs, int64_t pitch);
  void (*small_m_gemm)(const SmallMArgs&);
  void (*unpack_nibbles)(const Nibbles&, float* values, int64_t pitch);
  /// Each row's dot product with a vector, which `x` holds as its even elements and then its odd
  /// ones. It writes `sums` in groups of four.
  void (*dot_nibbles)(const Nibbles&, const float* x, float* sums);
  /// Measures peak throughput: runs FMAs that touch no memory, and returns the number of FLOPs.
  double (*run_peak_fma)(int64_t rounds);
  Amx amx;
  std::array<WinogradTransforms, 2> winograd;  // F(4, 3) and F(4x4, 3x3).

  /// Converts a block of any type and strides to float32 rows that are `pitch` apart.
  void (*load_block)(DType, const void* source, const Block&, float* values, int64_t pitch);
  /// Converts `count` contiguous floats to the given type.
  void (*store_run)(const float* values, int64_t count, DType, void* target);
  /// Rounds floats in place to the nearest fp16 or bf16. DType::Undefined does nothing.
  void (*round_run)(float* values, int64_t count, DType);

  RunRegisterProgram run_register_program;
  // Which scalar operations a register program can run. The others use plain C++.
  std::array<bool, std::size(ir::kScalarOps)> has_instruction;
  TileFunction power, random;
  /// Uniform random numbers in [0, 1), for the counters first + i * row_stride + j * column_stride.
  /// The result is contiguous, but is written in whole vectors.
  void (*draw)(uint64_t key, int64_t first, const Block&, float* uniform);
  Accumulate sum_floats, max_floats, min_floats, sum_doubles;
  Accumulate sum_widened, sum_widened_squares;  // Of floats, into doubles.

  /// Softmax or log-softmax of one row. `result` may be `row`, or null. The return value is valid
  /// only with `logarithm` or a null `result`.
  LogSumExp (*softmax)(const float* row, int64_t count, bool logarithm, float* result);
  void (*masked_softmax)(const Scores&);
  /// How many leading keys the first row needs: its masks give all later keys a probability of
  /// exactly zero.
  int64_t (*reach)(const Scores&);
  std::array<CellFunctions, 2> cells;  // For each ir::CellKind.

  /// One row pass of a depthwise convolution.
  void (*depthwise)(const DepthwiseLines&, const DepthwiseRow&, const float* weights,
                    float* result);
  /// totals[t] += sum over p of gradient[p] * x[p + t]. `totals` has the layout of the weights.
  void (*depthwise_weight_gradient)(const DepthwiseLines&, const DepthwiseRow&,
                                    const float* gradient, float* totals);
  /// The same two for a convolution in small groups.
  void (*grouped_conv)(const PixelRun&, const Groups&, const float* weights, float* result);
  void (*grouped_weight_gradient)(const PixelRun&, const Groups&, const float* gradient,
                                  float* totals);
  /// `winners` gets the argmax of each result, as a tap number.
  void (*max_pool)(const PixelRun&, float* result, uint8_t* winners);
  void (*max_pool_gradient)(const PixelRun&, float* result);
};

/// The instruction sets that this CPU runs, the best last.
std::vector<Isa> available_isas();
const Simd& simd_for(Isa isa);
/// The best table for this CPU, or the one that the environment variable ONNXGRAD_ISA names.
const Simd& default_simd();

}  // namespace onnxgrad::cpu
