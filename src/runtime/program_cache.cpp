// Finding, compiling and dropping programs.
#include "runtime/program_cache.hpp"

#include "core/fail.hpp"
#include "core/paging.hpp"
#include "passes/pipeline.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kMostPrograms = 64;
constexpr size_t kMostLaunches = 100000;  // In all programs. Each takes about 1.5 kB.

}  // namespace

bool ProgramCache::fits(const Entry& entry, std::string_view kind,
                        std::span<const Tensor> inputs) const {
  const auto same = [](const ir::Type& type, const Tensor& tensor) {
    return type.dtype == tensor.dtype() && type.shape == tensor.shape();
  };
  return entry.kind == kind && entry.program->workers() == device_.workers() &&
         std::ranges::equal(entry.inputs, inputs, same);
}

ProgramCache::Entry ProgramCache::compiled(std::string_view kind, std::span<const Tensor> inputs,
                                           const Build& build,
                                           const CompileOptions& options) const {
  auto graph = std::make_unique<ir::Graph>(evaluator_on(options.fuse ? device_.host() : device_));
  graph->trace = std::make_shared<ir::PassTrace>();
  Entry entry{std::string(kind), {}, nullptr};
  ir::Values values;
  for (const Tensor& input : inputs) {
    values.push_back(graph->input(input));
    entry.inputs.push_back(values.back().type());
  }
  build(*graph, values);
  entry.program = std::make_unique<Program>(std::move(graph), device_, options);
  return entry;
}

void ProgramCache::add(Entry entry) {
  entries_.push_front(std::move(entry));
  size_t launches = 0;
  for (const Entry& kept : entries_) launches += kept.program->schedule().launches.size();
  while (entries_.size() > kMostPrograms || (launches > kMostLaunches && entries_.size() > 4)) {
    launches -= entries_.back().program->schedule().launches.size();
    entries_.pop_back();
  }
}

void ProgramCache::fit_latest(Arena& arena) try {
  const auto now = [&] { return std::pair(Pageable::revision(), arena.memory().size()); };
  if (!is_bounded() || entries_.front().fitted_at == now()) return;
  try {
    fit_within(bound_, latest(), arena);
  } catch (const OverBound&) {
    if (entries_.size() == 1) throw;
    entries_.resize(1);  // The other programs take memory too.
    fit_within(bound_, latest(), arena);
  }
  arena.reserve(latest().arena_bytes());
  entries_.front().fitted_at = now();
} catch (...) {
  entries_.pop_front();
  throw;
}

void ProgramCache::check_memory(std::span<const Tensor> inputs, Arena& arena,
                                const Build& build) const {
  if (is_bounded()) check_fit(bound_, *compiled("", inputs, build, options_).program, arena);
}

void ProgramCache::run(std::string_view kind, std::span<const Tensor> inputs,
                       std::vector<Tensor>& outputs, Arena& arena, const Build& build) {
  // Lowering is deterministic, so programs that agree on their first guards share the next one.
  std::vector<Tensor> seen;
  const auto agrees = [&](const Entry& entry) {
    if (!fits(entry, kind, inputs)) return false;
    const std::vector<Tensor>& guards = entry.program->guards();
    return guards.size() >= seen.size() &&
           std::equal(seen.begin(), seen.end(), guards.begin(), identical);
  };
  // Lowering computes a guarded value node by node, on the host. A compiled program can round
  // differently, so for a borderline value even a fresh program can fail its guard. The second
  // attempt is therefore unfused, and lowering computes the value on the device itself.
  for (int attempts = 0;;) {
    if (const auto found = std::ranges::find_if(entries_, agrees); found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else if (attempts++ < 2) {
      CompileOptions options = options_;
      options.fuse = options.fuse && attempts == 1;
      add(compiled(kind, inputs, build, options));
    } else {
      fail("a value that decides a shape or a branch changed while it was being read");
    }
    fit_latest(arena);
    latest().prepare_outputs(outputs);
    latest().launch_seconds.assign(is_timed_ ? latest().schedule().launches.size() : 0, 0);
    std::optional<Miss> miss = latest().run(inputs, outputs, arena);
    if (!miss) return;
    seen.assign(latest().guards().begin(),
                latest().guards().begin() + static_cast<ptrdiff_t>(miss->guard));
    seen.push_back(std::move(miss->found));
  }
}

}  // namespace onnxgrad
