// The list of passes. To add one, write its function and give it a line here.
#include "passes/pipeline.hpp"

#include <atomic>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/text.hpp"
#include "graph/printer.hpp"
#include "graph/verify.hpp"
#include "passes/few_filters.hpp"
#include "passes/fusion/fuse.hpp"
#include "passes/fusion/order.hpp"
#include "passes/fusion/prologues.hpp"
#include "passes/fusion/recompute.hpp"
#include "passes/layout.hpp"
#include "passes/schedule/printer.hpp"
#include "passes/schedule/verify.hpp"
#include "passes/simplify.hpp"

namespace onnxgrad::ir {
namespace {

template <void (*kPass)(Schedule&)>
void for_any_target(Schedule& schedule, const Target& /*target*/) {
  kPass(schedule);
}

const Pass kPasses[] = {
    // While the graph is built. The two patterns are matched as each ONNX node is lowered, ahead of
    // autodiff, so that they get their own gradient rules.
    {"attention", Pass::Optional,
     "Turns softmax(Q K^T) V, with its scales, masks and dropout, into one Attention"},
    {"log-sum-exp", Pass::Optional, "Turns log(sum(exp(x))) into a form that cannot overflow"},
    {"lower", Pass::Required, "Turns ONNX nodes into primitives with known shapes"},
    {"slice-pushdown", Pass::Optional,
     "Moves slices towards the inputs, so that rows which nothing reads are not computed"},
    {"pack-tokens", Pass::Optional,
     "Computes what treats each token by itself only for the tokens that matter"},
    {"autodiff", Pass::Required, "Appends the backward pass"},
    {"precision", Pass::Required, "Under mixed precision, narrows the operands of matmuls"},
    {"stochastic-rounding", Pass::Optional,
     "Rounds narrow weights and optimizer state at random, so that small updates add up"},

    // From graph to graph.
    {"simplify", Pass::Required,
     "Drops dead nodes, and expands primitives that have no kernel for their types", simplify},
    {"few-filters", Pass::Optional,
     "Rewrites convolutions whose results have too few channels to fill a vector",
     widen_few_filters},

    {"layout", Pass::Required,
     "Gives each value a buffer and strides, and makes one launch of each node", lay_out},

    // From schedule to schedule.
    {"attach-counts", Pass::Optional,
     "Moves each count of overflows into the launch that makes its operand",
     for_any_target<attach_overflow_counts>},
    {"inline-gathers", Pass::Optional, "Lets expressions read the rows of a table in place",
     for_any_target<inline_gathers>},
    {"inline", Pass::Optional,
     "Moves an elementwise value into its only reader, or a cheap one into all", inline_values},
    {"recompute", Pass::Optional,
     "Computes cheap activations again in the backward pass, so that they are not kept",
     for_any_target<recompute_activations>},
    {"prologues", Pass::Optional, "Computes a large, cheap operand inside the kernels that read it",
     attach_prologues},
    {"delay", Pass::Optional, "Moves launches with large results to just before their first reader",
     for_any_target<delay_large_results>},
    {"hoist", Pass::Optional,
     "Moves updates, reductions and small launches as early as they can go",
     for_any_target<hoist_eager_launches>},
    {"merge", Pass::Optional,
     "Makes expressions the epilogues of the launches that make, or also read, their operands",
     merge_launches},
    {"drop-stores", Pass::Optional, "Removes stores that nothing reads any more",
     for_any_target<drop_unread_stores>},

    // In runtime/program.cpp.
    {"rematerialize", Pass::Required,
     "Under a memory limit, runs launches of the forward pass again until the arena fits"},
    {"kernels", Pass::Required,
     "Chooses each launch's kernel, and each buffer's place in the arena"},

    // On a GPU. These are read when the model is loaded.
    {"split-k", Pass::Optional, "Makes a deep product with a small result in parts"},
    {"join", Pass::Optional, "Launches the small updates that share a kernel together"},
    {"lanes", Pass::Optional, "Lets independent kernels run at once"},
};

bool verifies([[maybe_unused]] const PassTrace* trace) {
#ifdef NDEBUG
  return trace != nullptr && trace->dumps();
#else
  return true;
#endif
}

}  // namespace

std::span<const Pass> passes() { return kPasses; }

std::vector<std::string> skipped_passes() {
  const char* given = std::getenv("ONNXGRAD_SKIP");
  std::vector<std::string> skipped, optional;
  for (std::string rest = given != nullptr ? given : ""; !rest.empty();) {
    const std::string name(trimmed(take_until(rest, ',')));
    const auto* pass = std::ranges::find(kPasses, name, &Pass::name);
    if (pass != std::end(kPasses) && pass->need == Pass::Optional) {
      skipped.push_back(name);
    } else if (!name.empty()) {
      for (const Pass& each : kPasses) {
        if (each.need == Pass::Optional) optional.emplace_back(each.name);
      }
      fail("ONNXGRAD_SKIP names \"{}\", which is {}. These can be skipped: {}{}", name,
           pass != std::end(kPasses) ? "required" : "no pass",
           fmt::format("{}", fmt::join(optional, ", ")), did_you_mean(name, optional));
    }
  }
  return skipped;
}

PassTrace::PassTrace() : skipped_(skipped_passes()) {
  static std::atomic<int> programs = 0;
  if (const char* folder = std::getenv("ONNXGRAD_DUMP")) folder_ = folder;
  if (dumps()) program_ = ++programs;
}

void PassTrace::dump(std::string_view pass, const std::string& text) {
  std::error_code error;
  if (create_directories(folder_, error); error)
    fail("ONNXGRAD_DUMP: cannot make the folder {}: {}", folder_.string(), error.message());
  within("ONNXGRAD_DUMP", [&] {
    AtomicFile file(folder_ / fmt::format("{:03}.{:02}-{}.txt", program_, ++files_, pass));
    file.write(fmt::format("# After {}. {}.\n", pass,
                           std::ranges::find(kPasses, pass, &Pass::name)->summary));
    file.write(text);
    file.commit();
  });
}

bool is_skipped(const Graph& graph, std::string_view pass) {
  return graph.trace && graph.trace->skips(pass);
}

void after_pass(const Graph& graph, std::string_view pass, const Values& roots) {
  if (graph.trace && graph.trace->dumps())
    graph.trace->dump(pass, to_string(graph, find_live(graph, roots)));
}

void after_pass(const Schedule& schedule, std::string_view pass, PassTrace* trace) {
  if (trace != nullptr && trace->dumps()) trace->dump(pass, to_string(schedule));
  if (verifies(trace)) within(fmt::format("after \"{}\"", pass), [&] { verify(schedule); });
}

Schedule schedule_graph(std::unique_ptr<Graph> graph, const Target& target, bool fuses) {
  const std::shared_ptr<PassTrace> trace = graph->trace;
  const bool has_spare_rows = graph->has_spare_rows;
  Schedule schedule;
  if (verifies(trace.get())) verify(*graph);
  for (const Pass& pass : kPasses) {
    if (trace && trace->skips(pass.name)) continue;
    if (const auto* rewrite = std::get_if<Pass::OnGraph>(&pass.run)) {
      if (std::unique_ptr<Graph> rewritten = (*rewrite)(*graph, target)) {
        graph = std::move(rewritten);
        graph->trace = trace;
      }
      after_pass(*graph, pass.name);
      if (verifies(trace.get())) verify(*graph);
    } else if (const auto* convert = std::get_if<Pass::ToSchedule>(&pass.run)) {
      schedule = (*convert)(*graph, target);
      graph.reset();
      after_pass(schedule, pass.name, trace.get());
    } else if (const auto* edit = std::get_if<Pass::OnSchedule>(&pass.run);
               edit != nullptr && fuses) {
      (*edit)(schedule, target);
      after_pass(schedule, pass.name, trace.get());
    }
  }
  for (Launch& launch : schedule.launches) launch.has_spare_rows = has_spare_rows;
  // Return a copy, allocated after the graphs are freed. The original is scattered among their
  // allocations, and a few dozen cached programs like that would fragment the heap enough to halve
  // the speed of compiling.
  return std::as_const(schedule);
}

}  // namespace onnxgrad::ir
