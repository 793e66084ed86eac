// Gather and scatter. Scatter sorts its indices instead of using atomics, so its sums are
// deterministic.
#include "core/lane_types.hpp"
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// Bitonic sort of `keys`, whose count is a power of two. Rounds that stay within a block share a
/// kernel, and each round that crosses blocks gets its own.
void add_sort(Plan& plan, const View& keys) {
  const int64_t count = keys.size(), within = std::min(count, 2 * kBlockThreads);
  const auto add_rounds = [&](const std::array<int64_t, 4>& runs_and_gaps) {
    Source source;
    std::vector<std::string> arguments{source.array(keys)};
    for (const int64_t number : runs_and_gaps) arguments.push_back(source.number(number));
    source.line("sort({});", listed(arguments));
    plan.launch(source, grid_of_items(count / 2));
  };
  if (count > 1) add_rounds({2, within, kBlockThreads, 1});
  for (int64_t run = 2 * within; run <= count; run *= 2) {
    for (int64_t gap = run / 2; gap > kBlockThreads; gap /= 2) add_rounds({run, run, gap, gap});
    add_rounds({run, run, kBlockThreads, 1});
  }
}

}  // namespace

void add_indexing(Plan& plan, const ir::Launch& launch) {
  const bool gathers = launch.op == ir::Op::Gather;
  const ir::Along along = std::get<ir::Along>(launch.attributes);
  const View& table = gathers ? launch.inputs[0] : launch.outputs[0];
  const View& indices = launch.inputs[gathers ? 1 : 0];
  const View& picked = gathers ? launch.outputs[0] : launch.inputs[1];
  if (picked.size() == 0 || table.size() == 0) return;
  const auto picking = [&](Source& source) {
    const std::span shape(table.shape);
    const std::array sizes{source.number(element_count(shape.first(along.axis))),
                           source.number(shape[along.axis]), source.divisor(indices.size()),
                           source.divisor(element_count(shape.subspan(along.axis + 1)))};
    return fmt::format("Picking{{{}}}", listed(sizes));
  };
  if (gathers) {
    const auto code = [&](Source& source, int64_t width, int /*which*/) {
      const std::array<std::string, 4> arguments{picking(source), "first", source.array(table),
                                                 source.array(indices)};
      return fmt::format("gather<{}>({})", width, listed(arguments));
    };
    return add_generated(
        plan,
        {code, grain_of(element_count(std::span(table.shape).subspan(along.axis + 1)), {table})},
        picked);
  }
  const View keys =
      plan.scratch(dense_view(DType::Int64, {threads_for(indices.size(), kMaxElements)}));
  const auto call = [&](const std::string& function, const std::vector<View>& views,
                        int64_t threads) {
    Source source;
    std::vector<std::string> arguments{picking(source)};
    for (const View& view : views) arguments.push_back(source.array(view));
    arguments.push_back(source.number(keys.size()));
    source.line("{}({});", function, listed(arguments));
    plan.launch(source, grid_of_items(threads));
  };
  call("make_keys", {indices, keys}, keys.size());
  add_sort(plan, keys);
  constexpr int64_t kChunk = 64;  // Sorted updates are combined in chunks of this many.
  const int64_t chunks = ceil_div(indices.size(), kChunk);
  const View partials =
      plan.scratch(dense_view(lane_of(table.dtype), {picked.size() / indices.size() * chunks}));
  const std::string types = fmt::format("<{0}, {1}, {2}<{1}>>", kChunk, lane_name(table.dtype),
                                        function_name(along.combiner));
  if (chunks > 1) call("scatter_chunks" + types, {picked, keys, partials}, partials.size());
  call("scatter" + types, {table, picked, keys, partials}, picked.size());
}

}  // namespace onnxgrad::cuda
