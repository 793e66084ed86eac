// The interface between the CUDA device and NVIDIA's libraries (the driver, NVRTC, cuBLASLt, cuDNN
// and NCCL). plugins/cuda implements it, so that nothing here includes NVIDIA's headers. The
// plug-in throws an Error for each status that is not success.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "graph/primitives.hpp"
#include "runtime/links.hpp"

namespace onnxgrad::cuda {

// NOLINTBEGIN(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
/// A batched GEMM, C[M, N] = A[M, K] * B[K, N], where M is `rows`, N `columns` and K `depth`.
struct MatmulSpec {
  struct Matrix {
    DType dtype;
    bool by_rows;                 // Row-major, as `c` always is, or else column-major.
    int64_t pitch, batch_stride;  // In elements. `pitch` is the leading dimension.
    uint32_t alignment;           // In bytes, of the start of each row or column.
    auto operator<=>(const Matrix&) const = default;
  };
  Matrix a, b, c;
  int64_t batches, rows, columns, depth;
  bool tf32;
  /// The operands after C are added to it. A bias is a row of C's type, and a residual a matrix
  /// with C's type and layout, which may be C itself. Both are aligned to kDeviceAlignment.
  bool has_bias = false, has_residual = false;
  auto operator<=>(const MatmulSpec&) const = default;
};

/// A tensor for cuDNN. Its first element is aligned to kDeviceAlignment.
struct Operand {
  DType dtype;
  Shape shape;
  Strides strides;
  auto operator<=>(const Operand&) const = default;
};

/// One pass of a convolution. Axes are in ONNX's order (NCHW), with two or three spatial axes.
/// `pass` says which operand is written: the output, or the gradient of the image or the weight.
struct ConvSpec {
  ir::Op pass;
  std::array<Operand, 3> operands;  // Image, weight and output.
  std::vector<int64_t> strides, dilations, pads_before, pads_after;
  bool tf32, direct, half_sums;  // For the last two, see ir::Window.
  auto operator<=>(const ConvSpec&) const = default;
};

/// Attention's forward pass, softmax(scale * Q K^T) V, with no mask.
struct AttentionSpec {
  std::array<Operand, 4>
      operands;  // Query, key, value and result: [batch, heads, positions, width].
  float scale;
  auto operator<=>(const AttentionSpec&) const = default;
};
// NOLINTEND(modernize-use-nullptr)

/// A cuBLASLt or cuDNN call, with its algorithm chosen for one spec. It is deterministic.
class Routine {
 public:
  virtual ~Routine() = default;
  /// `workspace` is aligned to 256 bytes.
  virtual void run(std::span<void* const> operands, void* workspace) = 0;

  size_t workspace_bytes = 0;
};

/// A kernel's launch configuration.
struct Grid {
  int64_t blocks_x, blocks_y;
  int64_t threads_x, threads_y;
  int64_t shared_bytes = 0;  // Dynamic shared memory, which a kernel gets by `shared_memory()`.
  int64_t jobs = 1;          // The blocks along z.
};

/// A node of a dependency graph. `queue` enqueues kernel launches, routines, `fetch`, `clear` or
/// `mark`, and `after` has the indices of the earlier tasks that must finish first.
struct Task {
  std::function<void()> queue;
  std::vector<int> after{};
};

/// One CUDA stream on one GPU. Calls are asynchronous unless they say otherwise.
class Gpu : public Queue {
 public:
  /// The product name and compute capability, such as "NVIDIA H100" and 90.
  virtual std::string name() const = 0;
  virtual int architecture() const = 0;
  /// The number of streaming multiprocessors (SMs).
  virtual int64_t processors() const = 0;
  /// The most shared memory that a block can have.
  virtual int64_t most_shared_bytes() const = 0;
  /// The GPU's UUID.
  virtual std::string identity() const = 0;

  virtual std::shared_ptr<void> allocate_pinned(size_t bytes) = 0;
  /// Uploads `pinned` to `staged` on a second stream, overlapping the work queued so far. The copy
  /// from `staged` to `target` follows that work.
  virtual void send(void* target, void* staged, const void* pinned, size_t bytes) = 0;
  /// Device to device.
  virtual void copy(void* target, const void* source, size_t bytes) = 0;
  /// Device to host.
  virtual void fetch(void* pinned, const void* source, size_t bytes) = 0;
  virtual void clear(void* target, size_t bytes) = 0;
  /// Records an event on the stream, for `wait_for_mark`.
  virtual void mark() = 0;
  /// Waits for the work before the last mark.
  virtual void wait_for_mark() = 0;
  /// Waits for CUDA's default stream.
  virtual void wait_for_others() = 0;
  /// Captures the tasks as one CUDA graph without running them. The result launches that graph.
  virtual std::function<void()> capture(std::span<const Task> tasks) = 0;

  /// NVRTC's version and options, as part of the kernel cache's key.
  virtual std::string compiler() const = 0;
  /// Compiles CUDA C++ to a cubin. Several threads may call this at once.
  virtual std::string compile(const std::string& source) const = 0;
  /// Any stream of this GPU can launch the result, until the process ends.
  virtual void* load(const std::string& binary, const std::string& name) = 0;
  /// `words` holds the kernel's only parameter, a struct of 64-bit words.
  virtual void launch(void* function, const Grid& grid, int64_t* words) = 0;

  // Each returns null if the library has no algorithm for the spec.
  virtual std::unique_ptr<Routine> routine(const MatmulSpec& spec) = 0;
  virtual std::unique_ptr<Routine> routine(const ConvSpec& spec) = 0;
  virtual std::unique_ptr<Routine> routine(const AttentionSpec& spec) = 0;

  /// One replica makes an NCCL unique id, and all replicas pass it to `join`.
  virtual std::string make_group() = 0;
  virtual std::unique_ptr<Links> join(const std::string& group, int rank, int size) = 0;
};

/// The plug-in's entry. Unless `is_exact`, an ordinal past the last GPU wraps around.
using OpenGpu = Gpu* (*)(int ordinal, bool is_exact);

}  // namespace onnxgrad::cuda
