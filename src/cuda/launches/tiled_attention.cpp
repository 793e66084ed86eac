// Launches the FlashAttention-style kernels of kernels/08_attention.cuh. The forward pass is one
// kernel. The backward pass is three: softmax statistics for each query, then dK and dV, and dQ.
// The last two only read the statistics, so they may run concurrently. Under a mask, one more
// kernel first finds the tiles that can be skipped.
#include "cuda/plan.hpp"
#include "graph/builders/attention.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kTileRows = 64, kNarrowestTile = 32, kWidestTile = 128;
constexpr std::string_view kForQueries = "backward<false>";

class TiledAttention {
 public:
  TiledAttention(Plan& plan, const ir::Launch& launch)
      : plan_(plan), launch_(launch), dtype_(launch.inputs[ir::Query].dtype) {
    for (const size_t index : {ir::Query, ir::Key, ir::ValueHeads, ir::OutputGradient}) {
      if (index < launch.inputs.size()) operands_.push_back(launch.inputs[index]);
    }
    for (const View& view : operands_) {
      if (view.dtype != dtype_ || !is_narrow(dtype_) || size_of(dtype_) != 2)
        dtype_ = DType::Float32;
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
    // A learned bias needs its gradient's zeros written.
    if (!std::get<ir::Scoring>(launch_.attributes).is_plain &&
        results.size() <= ir::kBiasGradient && operands_[ir::Key].shape.end()[-2] > kTileRows)
      find_hidden_tiles();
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

  /// Heads that share their masks share their flags.
  void find_hidden_tiles() {
    const View &visible = launch_.inputs[ir::Visible], &bias = launch_.inputs[ir::Bias];
    Shape all = visible.shape;
    for (int64_t& size : std::span(all).last(2)) size = ceil_div(size, kTileRows);
    Shape own = all;
    for (size_t axis = 0; axis + 2 < own.size(); ++axis) {
      if (visible.strides[axis] == 0 && bias.strides[axis] == 0) own[axis] = 1;
    }
    View flags = plan_.scratch(dense_view(DType::Bool, own));
    Source source;
    source.line("Index head = blockIdx.x;");
    source.line("const Index first = {}.split(head) * {};", source.divisor(own.end()[-2]),
                kTileRows);
    std::vector arguments{scoring_of(source, launch_, "0", queries_), std::string("first")};
    const std::string array = source.array(flags);
    arguments.push_back(
        fmt::format("{}.from(Index(blockIdx.x) * {})", array, source.number(own.back())));
    arguments.push_back(masks_of(launch_, false, [&](View view) {
      std::copy(own.begin(), own.end() - 2, view.shape.begin());
      return place_in(source, view);
    }));
    source.line("find_hidden_tiles({});", listed(arguments));
    plan_.launch(source, {flags.size() / own.back(), 1, kBlockThreads, 1});
    plan_.only_read(flags);
    for (size_t axis = 0; axis < own.size(); ++axis) flags.strides[axis] *= own[axis] > 1 ? 1 : 0;
    flags.shape = all;
    hidden_ = flags;
  }

  std::string is_hidden(Source& source) const {
    if (!hidden_) return "[](Index, Index) { return false; }";
    const auto [flags, place] = place_in(source, *hidden_);
    return fmt::format(
        "[&, flags = {}](Index row, Index key) {{ row /= 64; key /= 64; return flags[{}] != 0; }}",
        flags, place);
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
    settings.push_back(is_hidden(source));
    for (const View& view : operands_) arguments.push_back(head_of(source, view));
    if (summaries) arguments.push_back(source.array(*summaries));
    for (const View& view : results) arguments.push_back(head_of(source, view));
    source.line("attention<{}, {}>({}).{}({});", source.type(dtype_), width_, listed(settings),
                function, listed(arguments));
    plan_.launch(source, {heads_ * tiles, 1, 32, 4, shared_bytes()});
  }

  Plan& plan_;
  const ir::Launch& launch_;
  std::vector<View> operands_;
  DType dtype_;                 // Of the tiles.
  std::optional<View> hidden_;  // Flags as [batch..., tiles of queries, tiles of keys].
  int64_t width_ = kNarrowestTile, queries_ = 0, heads_ = 0;
};

}  // namespace

bool try_tiled_attention(Plan& plan, const ir::Launch& launch) {
  TiledAttention attention(plan, launch);
  if (attention.fits()) attention.add();
  return attention.fits();
}

}  // namespace onnxgrad::cuda
