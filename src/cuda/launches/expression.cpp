// The CUDA code generator for fused elementwise expressions and reductions.
//
// Reductions over the same axes share one kernel, called a pass. The last pass also makes the
// elementwise stores, since those may overwrite what the passes load. A reduction that is spread
// over several blocks writes partial results, which the last block to finish combines in a fixed
// order.
#include <cmath>
#include <numeric>

#include "core/lane_types.hpp"
#include "cuda/launches/split.hpp"
#include "cuda/plan.hpp"
#include "graph/builders/reductions.hpp"

namespace onnxgrad::cuda {
namespace {

using ir::Instruction;
using ir::ScalarOp;

/// An output of the expression: a store, or with `limit`, an overflow count.
struct Sink {
  ir::Store store;
  std::optional<float> limit{};
};

/// Writes the source of one kernel. A thread handles `split.width` consecutive elements at a time,
/// from the index `first` on, with vector loads and stores where the views allow.
class Pass {
 public:
  Pass(const ir::Expression& expression, const ElementGenerator& maker, const Split& split,
       bool commits)
      : expression_(expression), maker_(maker), split_(split), values_(expression.code.size()) {
    if (commits) source.line("if ({}[0] != 0) return;", source.array(status_view()));
    source.reaches(expression.size);
  }

  /// If the grid has parts, `partials` has a dense view [blocks_y, kept] for each sink that
  /// reduces.
  void write(const std::vector<Sink>& sinks, const std::vector<View>& partials) {
    const bool inside = split_.reduces_innermost;
    const int64_t width = split_.width, kept_width = inside ? 1 : width;
    source.line("const Index kept = {} * {};", inside ? "row_number()" : "thread_number()",
                kept_width);
    source.line("const bool is_live = kept < {};", source.number(split_.kept.size()));
    if (maker_.code) value(0);
    for (size_t i = 0; i < sinks.size(); ++i) {
      const ir::Store& store = sinks[i].store;
      store.reduces() ? start_total(i, sinks[i], kept_width) : add_store(i, store);
    }
    if (split_.reduced.size() == 1) {
      source.line("if (is_live) {{\nconst Index first = kept;");
    } else {
      source.line("const Index start = is_live ? {} : 0;", source.offset(split_.kept, "kept"));
      source.line("const Index end = is_live ? {} : 0;", source.number(split_.reduced.size()));
      // Loads can be started early only if no store lies between them.
      const bool only_loads = !maker_.code && std::ranges::all_of(sinks, [](const Sink& sink) {
        return sink.store.reduces();
      });
      source.line("#pragma unroll {}", only_loads ? 4 : 1);
      source.line(
          "for (Index r = Index(blockIdx.y * blockDim.{0} + threadIdx.{0}) * {1}; r < end; "
          "r += Index(gridDim.y * blockDim.{0}) * {1}) {{",
          inside ? 'x' : 'y', inside ? width : 1);
      source.line("const Index first = start + {};", source.offset(split_.reduced, "r"));
    }
    source.line("{}{}{}}}", before_, each(width, within_), after_);
    if (split_.grid.blocks_y > 1) add_second_stage(sinks, partials, kept_width);
    for (size_t i = 0; i < sinks.size(); ++i) {
      if (sinks[i].store.reduces())
        finish_total(i, sinks[i].store, Split::kept_of(sinks[i].store.view), "0", kept_width);
    }
  }

  Source source;

 private:
  static std::string each(int64_t count, const std::string& code) {
    return fmt::format("UNROLLED(j, {}) {{\n{}}}\n", count, code);
  }

  /// Whether the elements of one thread share a row.
  bool stays_in_row(const View& view) const { return view.shape.back() % split_.width == 0; }
  /// Whether those elements can move as one aligned vector.
  bool is_packed(const View& view) const {
    const auto fits = [&](int64_t step) { return step % split_.width == 0; };
    return split_.width > 1 && stays_in_row(view) && view.strides.back() == 1 &&
           fits(view.offset) && std::all_of(view.strides.begin(), view.strides.end() - 1, fits);
  }

  std::string offset(const View& view, std::string_view index) {
    if (view.picks.empty()) return source.offset(view, index);
    const int64_t width = view.shape[1];
    source.reaches(view.table_rows * width);
    const std::string row = source.offset({0, 0, {}, view.shape, {1, 0}}, index);
    const std::string picks = source.array(view.picks[0]), rows = source.number(view.table_rows);
    return fmt::format("{0} + (clamped({1}[{2}], {3}) - {2}) * {4}", index, picks, row, rows,
                       source.number(width));
  }

  std::string load(const View& view, int number) {
    if (view.buffer == ir::kIotaBuffer) {
      const std::string first = source.number(view.offset);
      return fmt::format("{}({} + {})", lane_name(view.dtype), first, offset(view, "index"));
    }
    const std::string array = source.array(view);
    if (is_packed(view)) {
      before_ += fmt::format("const auto pack{} = {}.lanes<{}>({});\n", number, array, split_.width,
                             offset(view, "first"));
      return fmt::format("pack{}.at[j]", number);
    }
    if (!stays_in_row(view) || view.strides.back() != 0)
      return fmt::format("{}[{}]", array, offset(view, "index"));
    before_ += fmt::format("const auto same{} = {}[{}];\n", number, array, offset(view, "first"));
    return fmt::format("same{}", number);
  }

  std::string make(const Instruction& product, int number) {
    before_ += fmt::format("const auto made{} = {};\n", number,
                           maker_.code(source, split_.width, product.operands[0]));
    return fmt::format("made{}.at[j]", number);
  }

  std::string rounded(DType dtype, const std::string& value) {
    return fmt::format("rounded<{}>({})", source.type(dtype), value);
  }

  /// Floats of fewer than 32 bits are rounded where the CPU rounds them: at a cast, for an equality
  /// test, and if they are also stored.
  std::string operand(int number, bool is_compared) {
    const DType dtype = expression_.code[number].dtype;
    const bool is_stored = std::ranges::any_of(expression_.stores, [&](const ir::Store& store) {
      return store.value == number && !store.reduces() && store.view.dtype == dtype;
    });
    const std::string name = value(number);
    return is_narrow(dtype) && (is_compared || is_stored) ? rounded(dtype, name) : name;
  }

  std::string apply(const Instruction& instruction) {
    const DType dtype = instruction.dtype;
    const bool casts = instruction.op == ScalarOp::Cast;
    std::vector<std::string> operands;
    for (int i = 0; i < ir::info(instruction.op).operands; ++i)
      operands.push_back(operand(instruction.operands[i], instruction.op == ScalarOp::Equal));
    if (casts && dtype == DType::Bool) return fmt::format("{} != 0", operands[0]);
    if (casts && is_narrow(dtype) &&
        expression_.code[instruction.operands[0]].dtype == DType::Float64)
      return rounded(dtype, fmt::format("to_odd({})", operands[0]));
    const std::string text =
        casts ? fmt::format("convert<{}>({})", lane_name(dtype), operands[0])
              : fmt::format("{}({})", ir::info(instruction.op).name, listed(operands));
    const bool wraps = is_integer(dtype) && size_of(dtype) < 8;
    return wraps || (casts && is_narrow(dtype)) ? rounded(dtype, text) : text;
  }

  /// Emits an instruction and its operands, each only once, and returns its variable's name.
  std::string value(int number) {
    if (!values_[number].empty()) return values_[number];
    const Instruction& instruction = expression_.code[number];
    const std::string text = instruction.kind == Instruction::Product ? make(instruction, number)
                             : instruction.kind == Instruction::Apply
                                 ? apply(instruction)
                                 : load(expression_.loads[instruction.operands[0]], number);
    within_ += fmt::format("const {} v{} = {};\n", lane_name(instruction.dtype), number, text);
    return values_[number] = fmt::format("v{}", number);
  }

  void add_store(size_t number, const ir::Store& store) {
    const std::string stored = value(store.value);
    const std::string array = source.array(store.view);
    before_ +=
        fmt::format("Pack<{}, {}> out{};\n", lane_name(store.view.dtype), split_.width, number);
    within_ += fmt::format("out{}.at[j] = {};\n", number, stored);
    after_ +=
        is_packed(store.view)
            ? fmt::format("{}.set_lanes({}, out{});\n", array, offset(store.view, "first"), number)
            : each(split_.width, fmt::format("{}.set({}, out{}.at[j]);\n", array,
                                             offset(store.view, "(first + j)"), number));
  }

  static std::string neutral_of(const ir::Store& store) {
    const double neutral = ir::neutral_element(store.combiner, store.view.dtype);
    return fmt::format("convert<{}>({})", lane_name(store.view.dtype),
                       std::isfinite(neutral) ? std::to_string(neutral)
                       : neutral > 0          ? "INFINITE"
                                              : "-INFINITE");
  }

  /// Declares a reduction's `count` accumulators, and emits their update.
  void start_total(size_t number, const Sink& sink, int64_t count) {
    const ir::Store& store = sink.store;
    const std::string_view lane = lane_name(store.view.dtype);
    source.line("{} total{}[] = {{{}}};", lane, number,
                listed(std::vector(count, neutral_of(store))));
    std::string term = value(store.value);
    if (sink.limit) term = fmt::format("!(Abs({}) < float({}))", term, source.real(*sink.limit));
    within_ += fmt::format("total{0}[j % {1}] = {2}<{3}>(total{0}[j % {1}], {4});\n", number, count,
                           function_name(store.combiner), lane, term);
  }

  /// Reduces the accumulators across the block, and stores them in `target`, from its element
  /// `start` on.
  void finish_total(size_t number, const ir::Store& store, const View& target,
                    const std::string& start, int64_t count) {
    const bool inside = split_.reduces_innermost;
    source.line("across<{0}, {1}, {2}<{1}>>(total{3});", inside, lane_name(store.view.dtype),
                function_name(store.combiner), number);
    const std::string array = source.array(target);
    const std::string place = source.offset(target, fmt::format("({} + kept + j)", start));
    source.line("if (is_live && threadIdx.{} == 0) {}", inside ? 'x' : 'y',
                each(count, fmt::format("{}.set({}, total{}[j]);\n", array, place, number)));
  }

  /// Each block stores its partial results. Only the last goes on, with all of those in its
  /// accumulators.
  void add_second_stage(const std::vector<Sink>& sinks, const std::vector<View>& partials,
                        int64_t count) {
    source.line("const Index pitch = {};", source.number(split_.kept.size()));
    for (size_t i = 0; i < sinks.size(); ++i) {
      if (sinks[i].store.reduces())
        finish_total(i, sinks[i].store, partials[i], "Index(blockIdx.y) * pitch", count);
    }
    source.line("if (!is_last_part({})) return;", source.array(counters_view()));
    for (size_t i = 0; i < sinks.size(); ++i) {
      const ir::Store& store = sinks[i].store;
      if (!store.reduces()) continue;
      source.line(
          "combine_parts<{0}, {1}, {2}<{1}>>(total{3}, {4}, {5}.from(kept), pitch, is_live);",
          split_.reduces_innermost, lane_name(store.view.dtype), function_name(store.combiner), i,
          neutral_of(store), source.array(partials[i]));
    }
  }

  const ir::Expression& expression_;
  const ElementGenerator& maker_;
  const Split& split_;
  std::vector<std::string> values_;
  // Before, in and after the loop over one thread's neighbouring elements.
  std::string before_, within_ = "const Index index = first + j;\n", after_;
};

void add_pass(Plan& plan, const ir::Expression& expression, const ElementGenerator& maker,
              const Split& split, const std::vector<Sink>& sinks) {
  constexpr int64_t kLargestJoined = 1 << 18;  // A larger update is worth a launch of its own.
  const int64_t parts = split.grid.blocks_y;
  std::vector<View> partials;
  for (const Sink& sink : sinks) {
    const View dense = dense_view(lane_of(sink.store.view.dtype), {parts, split.kept.size()});
    partials.push_back(parts > 1 && sink.store.reduces() ? plan.scratch(dense) : dense);
  }
  Pass pass(expression, maker, split, plan.commits);
  pass.write(sinks, partials);
  plan.launch(pass.source, split.grid,
              plan.commits && !maker.code && expression.size <= kLargestJoined);
}

/// The largest vector width, 4 or 8 elements. A thread moves up to 16 bytes of each operand, unless
/// that leaves too few threads or registers.
int64_t widest_for(const ir::Expression& expression, const ElementGenerator& maker) {
  constexpr int64_t kSmallestWidened = 1 << 19, kMostSums = 4;
  const auto is_wide = [](const View& view) { return !view.repeats() && size_of(view.dtype) > 2; };
  const bool stays = expression.size < kSmallestWidened ||
                     std::ranges::any_of(expression.loads, is_wide) ||
                     std::ranges::any_of(expression.stores, is_wide, &ir::Store::view) ||
                     std::ranges::count_if(expression.stores, &ir::Store::reduces) > kMostSums;
  return std::gcd(stays ? 4 : 8, maker.grain);
}

}  // namespace

void add_expression(Plan& plan, const ir::Expression& expression, const ElementGenerator& maker) {
  std::vector<Sink> sinks;
  for (const ir::OverflowCount& overflow_count : expression.overflow_counts)
    sinks.push_back(
        {{overflow_count.value, overflow_count.view, ir::Combiner::Sum}, overflow_count.limit});
  for (const ir::Store& store : expression.stores) sinks.push_back({store});
  if (sinks.empty() && !maker.code) return;
  const int64_t widest = widest_for(expression, maker);
  std::vector<Split> splits;
  for (const Sink& sink : sinks) {
    if (sink.store.reduces() && !contains(splits, Split(sink.store.view, widest)))
      splits.emplace_back(sink.store.view, widest);
  }
  if (splits.empty()) splits.emplace_back(dense_view(DType::Int64, {expression.size}), widest);
  for (const Split& split : splits) {
    std::vector<Sink> own;
    std::ranges::copy_if(sinks, std::back_inserter(own), [&](const Sink& sink) {
      return sink.store.reduces() ? Split(sink.store.view, widest) == split
                                  : &split == &splits.back();
    });
    add_pass(plan, expression, maker, split, own);
  }
}

void add_generated(Plan& plan, const ElementGenerator& maker, const View& target,
                   ir::Combiner combiner) {
  add_expression(plan,
                 {target.size(),
                  {},
                  {{Instruction::Product, target.dtype}},
                  {{0, flattened(target), combiner}},
                  {}},
                 maker);
}

}  // namespace onnxgrad::cuda
