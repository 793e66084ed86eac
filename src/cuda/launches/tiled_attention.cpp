// Launches the FlashAttention-style kernels of kernels/08_attention.cuh. The forward pass is one
// kernel. The backward pass is three: softmax statistics for each query, then dK and dV, and dQ.
// The last two only read the statistics, so they may run concurrently.
#include "cuda/plan.hpp"
#include "graph/builders/attention.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kTileRows = 64, kNarrowestTile = 32, kWidestTile = 128;
constexpr std::string_view kForQueries = "backward<false>";

class TiledAttention {
 public:
  TiledAttention(Plan& plan, const ir::Launch& launch) : plan_(plan), launch_(launch) {
    for (const size_t index : {ir::Query, ir::Key, ir::ValueHeads, ir::OutputGradient}) {
      if (index < launch.inputs.size()) operands_.push_back(launch.inputs[index]);
    }
    for (const View& view : operands_) {
      // The loss scale does not check the scores for overflow, so they are never float16.
      if (view.dtype != DType::BFloat16) dtype_ = DType::Float32;
      width_ = std::max(width_, threads_for(view.shape.back(), kMaxElements));
    }
    queries_ = operands_[ir::Query].shape.end()[-2];
    heads_ = operands_[ir::Query].size() / queries_ / operands_[ir::Query].shape.back();
  }

  bool fits() const {
    return width_ <= kWidestTile && shared_bytes() <= plan_.context.gpu->most_shared_bytes() &&
           std::ranges::count(operands_, ir::kIotaBuffer, &View::buffer) == 0;
  }

  void add() {
    const std::vector<View>& results = launch_.outputs;
    if (launch_.op == ir::Op::Attention) return launch("forward", queries_, {}, results);
    const View summaries = plan_.scratch(dense_view(DType::Float32, {heads_, queries_, 4}));
    launch("summarize", queries_, summaries, {});
    plan_.only_read(summaries);
    launch("backward<true>", results[ir::Key].shape.end()[-2], summaries,
           {results[ir::Key], results[ir::ValueHeads]});
    launch(kForQueries, queries_, summaries, {results[ir::Query], results[ir::Query]});
  }

 private:
  int64_t pack() const { return static_cast<int64_t>(kDeviceAlignment / size_of(dtype_)); }
  int64_t shared_bytes() const {
    return std::ssize(operands_) * kTileRows * (width_ + pack()) *
           static_cast<int64_t>(size_of(dtype_));
  }

  /// Source text for the view's Array, advanced to the head that this block works on.
  static std::string start_of(Source& source, const View& view) {
    const size_t rank = view.shape.size();
    const std::string array = source.array(view);
    source.reaches(std::abs(view.strides[rank - 2]) * view.shape[rank - 2] +
                   std::abs(view.strides.back()) * view.shape.back());
    return fmt::format("{}.from({})", array,
                       source.offset(sliced(sliced(view, rank - 1, 0, 1), rank - 2, 0, 1), "head"));
  }

  std::string head_of(Source& source, const View& view) const {
    const auto fits = [&](int64_t number) { return number % pack() == 0; };
    const bool is_packed = view.dtype == dtype_ && view.strides.back() == 1 && fits(view.offset) &&
                           fits(view.shape.back()) &&
                           std::all_of(view.strides.begin(), view.strides.end() - 1, fits);
    std::vector fields{start_of(source, view)};
    for (const int64_t number :
         {view.shape.end()[-2], view.shape.back(), view.strides.end()[-2], view.strides.back()})
      fields.push_back(source.number(number));
    return fmt::format("Head<Array<{}>, {}>{{{}}}", source.type(view.dtype), is_packed,
                       listed(fields));
  }

  static std::pair<std::string, std::string> place_in(Source& source, const View& mask) {
    const std::string start = start_of(source, mask);
    const std::string row =
        source.offset({0, 0, {}, {mask.shape.end()[-2]}, {mask.strides.end()[-2]}}, "row");
    const std::string key =
        source.offset({0, 0, {}, {mask.shape.back()}, {mask.strides.back()}}, "key");
    return {start, row + " + " + key};
  }

  /// Launches a method of Attention, with one block for each head and tile of `rows`.
  void launch(std::string_view function, int64_t rows, const std::optional<View>& summaries,
              const std::vector<View>& results) {
    const int64_t tiles = ceil_div(rows, kTileRows);
    Source source;
    source.line("Index head = blockIdx.x;");
    source.line("const Index first = {}.split(head) * {};", source.divisor(tiles), kTileRows);
    std::vector<std::string> settings{
        scoring_of(source, launch_, "head * " + source.number(queries_), queries_), "first"},
        arguments;
    settings.push_back(masks_of(launch_, function == kForQueries,
                                [&](const View& view) { return place_in(source, view); }));
    for (const View& view : operands_) arguments.push_back(head_of(source, view));
    if (summaries) arguments.push_back(source.array(*summaries));
    for (const View& view : results) arguments.push_back(head_of(source, view));
    source.line("attention<{}::Stored, {}>({}).{}({});", source.type(dtype_), width_,
                listed(settings), function, listed(arguments));
    plan_.launch(source, {heads_ * tiles, 1, 32, 4, shared_bytes()});
  }

  Plan& plan_;
  const ir::Launch& launch_;
  std::vector<View> operands_;
  DType dtype_ = DType::BFloat16;  // Of the tiles.
  int64_t width_ = kNarrowestTile, queries_ = 0, heads_ = 0;
};

}  // namespace

bool try_tiled_attention(Plan& plan, const ir::Launch& launch) {
  TiledAttention attention(plan, launch);
  if (attention.fits()) attention.add();
  return attention.fits();
}

}  // namespace onnxgrad::cuda
