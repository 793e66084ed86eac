// The GPU's implementation of one ir::Launch. A Plan records a list of generated kernels and
// library calls, and the scratch memory between them. The add_ and try_ functions, which are
// defined in launches/, append to a plan. Running it adds those actions to the context's TaskList,
// with the bytes that each reads and writes.
#pragma once

#include "cuda/context.hpp"
#include "cuda/functions.hpp"
#include "cuda/source.hpp"

namespace onnxgrad::cuda {

constexpr int64_t kBlockThreads = 256;

/// The smallest power of two that is not below `count`, but at most `limit`.
int64_t threads_for(int64_t count, int64_t limit = kBlockThreads);
/// A thread for each of `count` items.
Grid grid_of_items(int64_t count);
/// For row-wise kernels: the threads along x share a row, and a block takes one row for each y.
Grid grid_of_rows(int64_t rows, int64_t length);

/// A contiguous view that has no memory yet. Plan::scratch gives it some.
View dense_view(DType dtype, const Shape& shape, const Axes& order);
View dense_view(DType dtype, const Shape& shape);
View transposed(const View& view, const Axes& order);
/// The last two axes swapped.
View transposed(const View& view);
View sliced(View view, size_t axis, int64_t first, int64_t count);
/// view[index], without the first axis.
View entry_of(View view, int64_t index);
/// The alignment in bytes of the view's first element, up to kDeviceAlignment.
uint32_t alignment_of(const View& view);

class Plan : public Kernel {
 public:
  Plan(Context& shared, const ir::Launch& launch);
  void run(const Frame& frame) override;

  /// Allocates scratch for a view from `dense_view`. A view that has memory is returned as it is.
  View scratch(View view);
  /// Promises that actions added after this call only read this scratch, so they may run
  /// concurrently.
  void only_read(const View& scratch);
  /// With `may_join`, it may share one launch with other plans' that have the same source and grid.
  void launch(const Source& source, const Grid& grid, bool may_join = false);
  void call(std::shared_ptr<Routine> routine, const std::vector<View>& operands);

  Context& context;
  const bool commits;  // It writes state, so its stores are skipped after a failed check.
  std::vector<Function*> functions;  // They must be loaded before a run.

 private:
  /// A launch of a generated `function`, or a call of a library's `routine`.
  struct Action {
    std::vector<Word> words;
    Function* function = nullptr;
    Grid grid{};
    size_t most_jobs = 1;
    std::shared_ptr<Routine> routine{};
  };

  /// A byte range of a buffer that the launch uses, for finding dependencies.
  struct Extent {
    int buffer;
    int64_t first, end;
    size_t writers;  // Only the first `writers` actions may write it.
  };

  std::vector<Action> actions_;
  std::vector<Extent> extents_;
  size_t scratch_bytes_ = 0, workspace_bytes_ = 0;
};

/// Generates the code for an expression's Product instructions. This is how a pool, a gather or a
/// generated convolution shares one kernel with its epilogue. `code` returns a CUDA expression for
/// a Pack of `width` elements, from the kernel's variable `first` on. That code runs even if
/// nothing uses its value.
struct ElementGenerator {
  /// `which` is the operand of the Product instruction.
  std::function<std::string(Source&, int64_t width, int which)> code{};
  int64_t grain = 0;  // The vector width must divide this. 0 allows any.
};
/// The Maker::grain that keeps vector accesses aligned, for rows of `length` in these views.
int64_t grain_of(int64_t length, const std::vector<View>& views);

void add_expression(Plan& plan, const ir::Expression& expression,
                    const ElementGenerator& maker = {});
/// Stores or reduces into `target` the elements that `maker` generates, with no other epilogue.
void add_generated(Plan& plan, const ElementGenerator& maker, const View& target,
                   ir::Combiner combiner = ir::Combiner::Replace);
/// Copies between views of one shape, converting the type. It does nothing if they are equal.
void add_copy(Plan& plan, const View& source, const View& target);

/// Where a library may write the launch's result before the epilogue, with the strides of
/// `launch.product`. That is the target of one of the epilogue's stores if this is safe, and else a
/// view that still needs Plan::scratch.
View result_buffer_for(const Plan& plan, const ir::Launch& launch);
/// Runs the launch's expression as a separate kernel, on a result in memory with any strides.
void add_epilogue(Plan& plan, const ir::Launch& launch, const View& product);

/// A batched GEMM, C[..., M, N] = A[..., M, K] * B[..., K, N]. Returns the view that holds C, which
/// is `preferred` if that is possible. `preferred` need not have memory yet.
View add_gemm(Plan& plan, const View& a, const View& b, const View& preferred);
/// The same, but C always ends up in `target`, which must have memory.
void add_gemm_into(Plan& plan, const View& a, const View& b, const View& target);

/// A MatMul with its expression, which is cuBLASLt's own epilogue if it only adds a bias or a
/// residual.
void add_matmul(Plan& plan, const ir::Launch& launch);
/// Returns the name of the algorithm that it has chosen.
std::string_view add_conv(Plan& plan, const ir::Launch& launch);
/// Returns false, and adds nothing, if the convolution does not suit Winograd's algorithm.
bool try_winograd(Plan& plan, const ir::Launch& launch);
/// Pools, their gradients, and convolutions without a library.
void add_window(Plan& plan, const ir::Launch& launch);
/// Whether it is a convolution with one input channel and one filter in each group.
bool is_depthwise(const ir::Launch& launch);
/// im2col of `image` into scratch. The result is [pixels of `output`, taps * channels].
View add_im2col(Plan& plan, const ir::Window& window, const View& image, const View& output,
                DType dtype);
void add_softmax(Plan& plan, const ir::Launch& launch);
void add_attention(Plan& plan, const ir::Launch& launch);
/// FlashAttention-style kernels. Returns false if the heads are too wide for a thread block.
bool try_tiled_attention(Plan& plan, const ir::Launch& launch);
/// Source text that constructs the Scoring of kernels/03_rows.cuh.
std::string scoring_of(Source& source, const ir::Launch& launch, const std::string& first_row,
                       int64_t rows);
/// Gives source text for a view's Array, and for the offset in it of the variables `row` and `key`.
using Locate = std::function<std::pair<std::string, std::string>(const View&)>;
/// Source text for three lambdas, which read the mask, read the bias, and store the bias's
/// gradient.
std::string masks_of(const ir::Launch& launch, bool gives_gradient, const Locate& locate);
void add_recurrence(Plan& plan, const ir::Launch& launch);
void add_indexing(Plan& plan, const ir::Launch& launch);

}  // namespace onnxgrad::cuda
