// Compiling a graph: run the passes, prepare the kernels, and plan the arena. The arena holds the
// planned buffers, followed by one scratch block for each worker.
#include "runtime/program.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/memory.hpp"
#include "passes/pipeline.hpp"
#include "passes/rematerialize.hpp"
#include "passes/schedule/printer.hpp"

namespace onnxgrad {
namespace {

using ir::Op;

constexpr int kMostTries = 200;
// Per-worker scratch up to this size has the same address in all launches, so that it stays in that
// worker's cache. Larger scratch is planned like a temporary.
constexpr size_t kMostKeptScratch = 2 << 20;

}  // namespace

std::byte* Arena::reserve(size_t bytes) {
  if (bytes > bytes_ || !memory_) {
    bytes_ = 0;
    memory_ = device_.allocate_over(std::move(memory_), bytes);
    bytes_ = bytes;
  }
  return static_cast<std::byte*>(memory_.get());
}

Program::Program(std::unique_ptr<ir::Graph> graph, const Device& device,
                 const CompileOptions& options)
    : device_(device), in_place_(options.in_place), workers_(device.workers()) {
  const std::shared_ptr<ir::PassTrace> trace = graph->trace;
  schedule_ = ir::schedule_graph(std::move(graph), device.target(), options.fuse);
  prepare(options.memory_limit ? 0 : device.slack());
  budget_ = plan_.bytes;
  if (options.memory_limit) {
    if (!shrink(*options.memory_limit, ir::kMostWork, 1))
      fail("memory_limit is too low: a step on this batch needs at least {} bytes", arena_bytes());
    ir::after_pass(schedule_, "rematerialize", trace.get());
  }
  if (trace && trace->dumps()) trace->dump("kernels", to_string());
  for (const ir::Launch& launch : schedule_.launches) {
    if (launch.op == Op::Guard) guards_.push_back(std::get<ir::Stored>(launch.attributes).tensor);
  }
}

void Program::prepare(size_t slack) {
  calls_.clear();
  worker_bytes_ = 0;
  std::vector<size_t> scratch_bytes;
  for (ir::Launch& launch : schedule_.launches) {
    poll_interrupt();
    launch.commits = schedule_.writes_state(launch);
    const Call& call = calls_.emplace_back(
        ir::is_effect(launch.op) ? Call() : kernels_.prepare(launch, device_, workers_));
    const Kernel* kernel = call.kernel;
    arguments_.resize(std::max(arguments_.size(), call.buffers.size()));
    size_t& bytes = scratch_bytes.emplace_back(kernel ? aligned(kernel->shared_bytes) : 0);
    if (kernel && kernel->worker_bytes > kMostKeptScratch) {
      bytes += workers_ * aligned(kernel->worker_bytes);
    } else if (kernel) {
      worker_bytes_ = std::max(worker_bytes_, aligned(kernel->worker_bytes));
    }
  }
  plan_ = plan_memory(schedule_, scratch_bytes, in_place_, slack);
}

bool Program::shrink(size_t limit, double most_work, int stride) {
  if (arena_bytes() <= limit) return true;
  if (!plain_) plain_ = schedule_;
  executor_.reset();
  ir::Schedule smallest = schedule_;
  size_t least = arena_bytes();
  // The sequence of budgets does not depend on the limit, so the least that an error reports is
  // sure to work as a limit.
  size_t budget = budget_;
  for (int tries = 0; tries < kMostTries && least > limit; tries += stride) {
    for (int step = 0; step < stride; ++step) budget -= budget / 32;
    std::optional<ir::Schedule> smaller =
        budget > least / 4 ? ir::rematerialize(*plain_, budget, most_work) : std::nullopt;
    if (!smaller) break;
    schedule_ = std::move(*smaller);
    prepare();
    if (arena_bytes() < least)
      std::tie(smallest, least, budget_) = std::tuple(schedule_, arena_bytes(), budget);
  }
  if (arena_bytes() != least) {
    schedule_ = std::move(smallest);
    prepare();
  }
  return least <= limit;
}

std::string Program::to_string() const {
  const std::map<int, size_t> offsets(plan_.buffers.begin(), plan_.buffers.end());
  const auto note = [&](size_t index) {
    const Kernel* kernel = kernel_of(index);
    if (kernel == nullptr) return std::string();
    std::string text = fmt::format("  kernel {}\n", kernel->name);
    for (const auto& [name, finding] : kernel->verdicts) {
      const auto* cycles = std::get_if<double>(&finding);
      text += cycles != nullptr
                  ? fmt::format("  # {}: about {:.3g} cycles\n", name, *cycles)
                  : fmt::format("  # not {}: {}\n", name, std::get<const char*>(finding));
    }
    schedule_.launches[index].each_write([&](const ir::View& view) {
      if (offsets.contains(view.buffer))
        text += fmt::format("  # temp{} is at byte {} of the arena\n", view.buffer,
                            offsets.at(view.buffer));
    });
    return text;
  };
  return fmt::format("# {} launches and {} kernels, in an arena of {} bytes.\n{}",
                     schedule_.launches.size(), kernel_count(), arena_bytes(),
                     ir::to_string(schedule_, note));
}

size_t Program::activation_bytes() const {
  std::vector<size_t> waiting(schedule_.buffers.size());
  size_t total = 0;
  for (const ir::Launch& launch : schedule_.launches) {
    if (launch.phase < ir::Phase::Backward) {
      launch.each_write([&](const ir::View& view) {
        waiting[view.buffer] = schedule_.buffers[view.buffer].bytes;
      });
    } else {
      launch.each_read(
          [&](const ir::View& view) { total += std::exchange(waiting[view.buffer], 0); });
    }
  }
  return total;
}

void Program::prepare_outputs(std::vector<Tensor>& outputs) const {
  outputs.resize(schedule_.outputs.size());
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const ir::Type& type = schedule_.outputs[slot];
    if (outputs[slot].dtype() != type.dtype || outputs[slot].shape() != type.shape) {
      outputs[slot] = Tensor(type.dtype, type.shape);
    }
  }
}

void Program::run_kernel(size_t launch, std::span<void* const> addresses, std::byte* arena) {
  const Call& call = calls_[launch];
  for (size_t i = 0; i < call.buffers.size(); ++i) arguments_[i] = addresses[call.buffers[i]];
  Frame frame{arguments_.data(), arena + plan_.scratch[launch], arena + plan_.bytes, worker_bytes_};
  if (call.kernel->worker_bytes > kMostKeptScratch) {
    frame.worker_scratch = frame.shared_scratch + aligned(call.kernel->shared_bytes);
    frame.worker_stride = aligned(call.kernel->worker_bytes);
  }
  call.kernel->run(frame);
}

std::optional<Miss> Program::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                 Arena& arena) {
  if (!executor_) executor_ = device_.executor_for(*this);
  return executor_->run(inputs, outputs, arena.reserve(arena_bytes()));
}

ir::Evaluator evaluator_on(const Device& device) {
  return [&device](const ir::Node& node, std::span<const Tensor> operands) {
    auto graph = std::make_unique<ir::Graph>();
    ir::Values inputs;
    for (const Tensor& operand : operands) inputs.push_back(graph->constant(operand));
    const ir::Value first = graph->add(node.op, inputs, node.types, node.attributes);
    for (int i = 0; i < std::ssize(node.types); ++i) graph->output(first.sibling(i));
    Program program(std::move(graph), device);
    Arena arena(device);
    std::vector<Tensor> results;
    program.prepare_outputs(results);
    program.run({}, results, arena);
    return results;
  };
}

void fail_check(const ir::Launch& launch, double value) {
  fail("{}{}", launch.origin ? *launch.origin + ": " : "",
       fmt::format(fmt::runtime(std::get<ir::Bounds>(launch.attributes).message), value));
}

bool holds(const Tensor& expected, const void* found) {
  return expected.size() == 0 || std::memcmp(expected.data(), found, expected.bytes()) == 0;
}

bool identical(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && holds(a, b.data());
}

}  // namespace onnxgrad
