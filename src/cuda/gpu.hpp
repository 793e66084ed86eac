// What the CUDA device needs from NVIDIA's libraries. A plug-in gives it, and raises an Error for
// each status that is not success.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "graph/primitives.hpp"
#include "runtime/links.hpp"

namespace onnxgrad::cuda {

// NOLINTBEGIN(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
/// For each batch, the matrix `c`, of `rows` by `columns`, is `a` times `b`.
struct MatmulSpec {
  struct Matrix {
    DType dtype;
    bool by_rows;  // As `c` always is.
    int64_t pitch, batch_stride;
    uint32_t alignment;  // In bytes, of each row or column.
    auto operator<=>(const Matrix&) const = default;
  };
  Matrix a, b, c;
  int64_t batches, rows, columns, depth;
  bool tf32;
  auto operator<=>(const MatmulSpec&) const = default;
};

/// Its first element is aligned to kDeviceAlignment.
struct Operand {
  DType dtype;
  Shape shape;
  Strides strides;
  auto operator<=>(const Operand&) const = default;
};

/// Axes are in ONNX's order, with two or three for positions. The pass says which one is written.
struct ConvSpec {
  ir::Op pass;
  std::array<Operand, 3> operands;  // Image, weight and output.
  std::vector<int64_t> strides, dilations, pads_before, pads_after;
  bool tf32, direct, half_sums;
  auto operator<=>(const ConvSpec&) const = default;
};

/// The forward pass, with no mask.
struct AttentionSpec {
  std::array<Operand, 4>
      operands;  // Query, key, value and result: [batch, heads, positions, width].
  float scale;
  auto operator<=>(const AttentionSpec&) const = default;
};
// NOLINTEND(modernize-use-nullptr)

/// A library's kernels for one spec. They give the same bits each time.
class Routine {
 public:
  virtual ~Routine() = default;
  /// `workspace` is aligned to 256 bytes.
  virtual void run(std::span<void* const> operands, void* workspace) = 0;

  size_t workspace_bytes = 0;
};

struct Grid {
  int64_t blocks_x, blocks_y;
  int64_t threads_x, threads_y;
  int64_t shared_bytes = 0;  // For `shared_memory()`.
};

/// Launches, routines, `fetch`, `clear` or `mark`, and the earlier tasks that they must follow.
struct Task {
  std::function<void()> queue;
  std::vector<int> after{};
};

/// One stream. Unless it says so, a call returns before its work is done.
class Gpu : public Queue {
 public:
  /// Such as "NVIDIA H100", and 90.
  virtual std::string name() const = 0;
  virtual int architecture() const = 0;
  virtual int64_t processors() const = 0;
  /// The most shared memory that a block can have.
  virtual int64_t most_shared_bytes() const = 0;
  /// No other GPU has the same.
  virtual std::string identity() const = 0;

  virtual std::shared_ptr<void> allocate_pinned(size_t bytes) = 0;
  /// Copies to `staged` at once, beside the work so far, and from there to `target` after it.
  virtual void send(void* target, void* staged, const void* pinned, size_t bytes) = 0;
  virtual void copy(void* target, const void* source, size_t bytes) = 0;
  virtual void fetch(void* pinned, const void* source, size_t bytes) = 0;
  virtual void clear(void* target, size_t bytes) = 0;
  virtual void mark() = 0;
  /// Waits for the work before the last mark.
  virtual void wait_for_mark() = 0;
  /// Waits for CUDA's default stream.
  virtual void wait_for_others() = 0;
  /// Queues nothing, and returns what queues all the tasks as one graph.
  virtual std::function<void()> capture(std::span<const Task> tasks) = 0;

  /// Its version and options.
  virtual std::string compiler() const = 0;
  /// Several threads may call this at once.
  virtual std::string compile(const std::string& source) const = 0;
  /// Any stream of this GPU can launch the result, until the process ends.
  virtual void* load(const std::string& binary, const std::string& name) = 0;
  /// `words` is the function's one argument.
  virtual void launch(void* function, const Grid& grid, int64_t* words) = 0;

  // Each is null if the library has nothing for it.
  virtual std::unique_ptr<Routine> routine(const MatmulSpec& spec) = 0;
  virtual std::unique_ptr<Routine> routine(const ConvSpec& spec) = 0;
  virtual std::unique_ptr<Routine> routine(const AttentionSpec& spec) = 0;

  /// One replica makes a group, and all join it.
  virtual std::string make_group() = 0;
  virtual std::unique_ptr<Links> join(const std::string& group, int rank, int size) = 0;
};

/// The plug-in's entry. Unless `is_exact`, an ordinal past the last GPU wraps around.
using OpenGpu = Gpu* (*)(int ordinal, bool is_exact);

}  // namespace onnxgrad::cuda
