// From a graph to kernels, and the loop that runs them.
#include "runtime/program.hpp"

#include <chrono>
#include <cstring>

#include "core/convert.hpp"
#include "core/fail.hpp"
#include "core/memory.hpp"
#include "graph/verify.hpp"
#include "transforms/fuse.hpp"
#include "transforms/layout.hpp"
#include "transforms/simplify.hpp"

namespace onnxgrad {
namespace {

using ir::Op;

void check_bounds(const ir::Step& step, const Frame& frame) {
  const auto& bounds = std::get<ir::Bounds>(step.attributes);
  const ir::View& view = step.inputs[0];
  std::array<double, 256> values;
  for (int64_t done = 0; done < view.size(); done += std::ssize(values)) {
    const int64_t count = std::min<int64_t>(view.size() - done, std::ssize(values));
    load_elements(view.dtype, advance(frame.at(view), done, size_of(view.dtype)), 1, count,
                  values.data());
    for (const double value : std::span(values).first(count)) {
      if (value >= bounds.lowest && value <= bounds.highest) continue;
      const std::string cause = fmt::format(fmt::runtime(bounds.message), value);
      throw Error(step.origin ? fmt::format("{}: {}", *step.origin, cause) : cause);
    }
  }
}

bool holds(const Tensor& expected, const void* found) {
  return expected.size() == 0 || std::memcmp(expected.data(), found, expected.bytes()) == 0;
}

}  // namespace

std::byte* Arena::reserve(size_t bytes) {
  if (bytes > bytes_ || !memory_) {
    memory_.reset();
    bytes_ = 0;
    memory_ = device_.allocate(bytes);
    bytes_ = bytes;
  }
  return static_cast<std::byte*>(memory_.get());
}

Program::Program(const ir::Graph& graph, const Device& device, const CompileOptions& options)
    : workers_(device.workers()) {
  ir::Graph simple;
  ir::simplify(graph, simple);
#ifndef NDEBUG
  ir::verify(graph);
  ir::verify(simple);
#endif
  schedule_ = ir::lay_out(simple);
  if (options.fuse) ir::fuse(schedule_);

  std::vector<size_t> scratch_bytes;
  for (const ir::Step& step : schedule_.steps) {
    if (step.op == Op::Guard) guards_.push_back(std::get<ir::Data>(step.attributes).tensor);
    const Call& call = calls_.emplace_back(
        ir::is_effect(step.op) ? Call() : kernels_.prepare(step, device, workers_));
    const Kernel* kernel = call.kernel;
    arguments_.resize(std::max(arguments_.size(), call.buffers.size()));
    scratch_bytes.push_back(kernel ? kernel->shared_bytes : 0);
    if (kernel) worker_bytes_ = std::max(worker_bytes_, aligned(kernel->worker_bytes));
  }
  plan_ = plan_memory(schedule_, scratch_bytes, options.in_place);
  for (const ir::Buffer& buffer : schedule_.buffers) {
    if (buffer.kind == ir::Buffer::Input || buffer.kind == ir::Buffer::Output) {
      slots_.push_back(static_cast<int>(addresses_.size()));
    }
    addresses_.push_back(buffer.tensor.data());
  }
}

size_t Program::activation_bytes() const {
  std::vector<size_t> waiting(schedule_.buffers.size());
  size_t total = 0;
  for (const ir::Step& step : schedule_.steps) {
    if (step.phase < ir::Phase::Backward) {
      step.each_write([&](const ir::View& view) {
        waiting[view.buffer] = schedule_.buffers[view.buffer].bytes;
      });
    } else {
      step.each_read(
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

void Program::bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                   std::byte* arena) {
  for (const auto& [buffer, offset] : plan_.buffers) addresses_[buffer] = arena + offset;
  for (const int index : slots_) {
    const ir::Buffer& buffer = schedule_.buffers[index];
    addresses_[index] = (buffer.kind == ir::Buffer::Input ? inputs : outputs)[buffer.slot].data();
  }
}

std::optional<Miss> Program::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                 Arena& arena) {
  using Clock = std::chrono::steady_clock;
  std::byte* const memory = arena.reserve(arena_bytes());
  bind(inputs, outputs, memory);
  const bool timed = !step_seconds.empty();
  size_t guard = 0;
  for (size_t index = 0; index < calls_.size(); ++index) {
    const Clock::time_point start = timed ? Clock::now() : Clock::time_point();
    const ir::Step& step = schedule_.steps[index];
    Frame frame{addresses_.data(), memory + plan_.scratch[index], memory + plan_.bytes,
                worker_bytes_};
    if (const Call& call = calls_[index]; call.kernel != nullptr) {
      for (size_t i = 0; i < call.buffers.size(); ++i) arguments_[i] = addresses_[call.buffers[i]];
      frame.buffers = arguments_.data();
      call.kernel->run(frame);
    } else if (step.op == Op::Check) {
      check_bounds(step, frame);
    } else if (const ir::View& view = step.inputs[0]; !holds(guards_[guard++], frame.at(view))) {
      return Miss{guard - 1, Tensor(view.dtype, view.shape, view.strides, frame.at(view)).clone()};
    }
    if (timed) step_seconds[index] += std::chrono::duration<double>(Clock::now() - start).count();
  }
  return std::nullopt;
}

ir::Evaluator evaluator_on(const Device& device) {
  return [&device](const ir::Node& node, std::span<const Tensor> operands) {
    ir::Graph graph;
    ir::Values inputs;
    for (const Tensor& operand : operands) inputs.push_back(graph.constant(operand));
    const ir::Value first = graph.add(node.op, inputs, node.types, node.attributes);
    for (int i = 0; i < std::ssize(node.types); ++i) graph.output(first.sibling(i));
    Program program(graph, device);
    Arena arena(device);
    std::vector<Tensor> results;
    program.prepare_outputs(results);
    program.run({}, results, arena);
    return results;
  };
}

bool identical(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && holds(a, b.data());
}

}  // namespace onnxgrad
