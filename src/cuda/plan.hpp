// One step on the GPU: a list of launches and library calls, and the functions that add to it.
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
/// The threads along x share a row.
Grid grid_of_rows(int64_t rows, int64_t length);

/// Gapless, and in scratch, but with no place there yet.
View dense_view(DType dtype, const Shape& shape, const Axes& order);
View dense_view(DType dtype, const Shape& shape);
View transposed(const View& view, const Axes& order);
/// The last two axes swapped.
View transposed(const View& view);
View sliced(View view, size_t axis, int64_t first, int64_t count);
/// One entry of the first axis.
View entry_of(View view, int64_t index);
/// Of its first element, up to kDeviceAlignment.
uint32_t alignment_of(const View& view);

class Plan : public Kernel {
 public:
  Plan(Context& shared, const ir::Launch& launch);
  void run(const Frame& frame) override;

  /// Gives a view its place, unless it has one.
  View scratch(View view);
  /// Says that what is added from now on does not write this scratch, and so need not take turns.
  void only_read(const View& scratch);
  void launch(const Source& source, const Grid& grid);
  void call(std::shared_ptr<Routine> routine, const std::vector<View>& operands);

  Context& context;
  const bool commits;
  std::vector<Function*> functions;  // They must be loaded before a run.

 private:
  struct Action {
    std::vector<Word> words;
    Function* function = nullptr;
    Grid grid{};
    std::shared_ptr<Routine> routine{};
  };

  /// Bytes of a buffer that the step uses.
  struct Extent {
    int buffer;
    int64_t first, end;
    size_t writers;  // So many actions, from the first, may write it.
  };

  std::vector<Action> actions_;
  std::vector<Extent> extents_;
  size_t scratch_bytes_ = 0, workspace_bytes_ = 0;
};

/// Makes an expression's products, a Pack of `width` from `first` on. Their code runs even if
/// nothing uses its value.
struct Maker {
  /// `which` is the operand of the Product instruction.
  std::function<std::string(Source&, int64_t width, int which)> code{};
  int64_t grain = 0;  // The width must divide this.
};
/// What the width must divide, for rows of `length` in these views.
int64_t grain_of(int64_t length, const std::vector<View>& views);

void add_expression(Plan& plan, const ir::Expression& expression, const Maker& maker = {});
/// Stores or reduces what `maker` gives.
void add_made(Plan& plan, const Maker& maker, const View& target,
              ir::Combiner combiner = ir::Combiner::Replace);
/// Of the same shape. It converts, and does nothing if they are the same.
void add_copy(Plan& plan, const View& source, const View& target);

/// Where a library may write a step's product, with its strides: the place of a store, if that is
/// safe, and else scratch that has no place yet.
View home_of_product(const Plan& plan, const ir::Launch& launch);
/// Runs the step's expression on a product, of any strides, that lies in memory.
void add_epilogue(Plan& plan, const ir::Launch& launch, const View& product);

/// Returns where the product lies: at `preferred`, which may have no place yet, if that is
/// possible.
View add_product(Plan& plan, const View& a, const View& b, const View& preferred);
/// `target` has a place.
void add_product_into(Plan& plan, const View& a, const View& b, const View& target);

/// Returns the name of the algorithm that it has chosen.
std::string_view add_conv(Plan& plan, const ir::Launch& launch);
/// Returns false if it does not suit.
bool try_winograd(Plan& plan, const ir::Launch& launch);
/// Pools, their gradients, and convolutions without a library.
void add_window(Plan& plan, const ir::Launch& launch);
/// Each filter has one channel of its own.
bool is_depthwise(const ir::Launch& launch);
/// The matrix of what the window sees of `image`: [pixels of `output`, taps * channels].
View add_patches(Plan& plan, const ir::Window& window, const View& image, const View& output,
                 DType dtype);
void add_softmax(Plan& plan, const ir::Launch& launch);
void add_attention(Plan& plan, const ir::Launch& launch);
/// Returns false if the heads are too wide for a block.
bool try_tiled_attention(Plan& plan, const ir::Launch& launch);
/// The kernels' Scoring.
std::string scoring_of(Source& source, const ir::Launch& launch, const std::string& first_row,
                       int64_t rows);
/// An array, and the place in it of a `row` and a `key`.
using Locate = std::function<std::pair<std::string, std::string>(const View&)>;
/// The kernels' functions that read the two masks, and the one that takes the bias's gradient.
std::string masks_of(const ir::Launch& launch, bool gives_gradient, const Locate& locate);
void add_recurrence(Plan& plan, const ir::Launch& launch);
void add_indexing(Plan& plan, const ir::Launch& launch);

}  // namespace onnxgrad::cuda
