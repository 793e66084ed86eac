// Runs a program on the GPU. Once its addresses repeat, it is replayed as one CUDA graph, or as
// several if launches need the host (host calls, and sends of gradient buckets).
//
// A run returns once its checks have passed and its outputs have arrived. The rest of it, which is
// most of a training step, overlaps with the caller's making and uploading the next batch.
#include <chrono>

#include "cuda/bindings.hpp"
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int kLanes = 8;  // The most kernels of a graph that may run at once.

class GpuExecutor : public Executor {
 public:
  GpuExecutor(Context& context, Program& program)
      : context_(context),
        gpu_(*context.gpu),
        program_(program),
        launches_(program.schedule().launches),
        bindings_(context, program),
        checks_(launches_.size()) {
    std::vector<Function*> functions;
    for (size_t index = 0; index < launches_.size(); ++index) {
      const ir::Launch& launch = launches_[index];
      if (launch.op == ir::Op::Check || launch.op == ir::Op::Guard) add_check(index);
      launch.each_write([&](const View& view) {
        if (program.schedule().buffers[view.buffer].kind == ir::Buffer::Output)
          reported_ = index + 1;
      });
      if (const Plan* plan =
              checks_[index] ? checks_[index].get() : static_cast<Plan*>(program.kernel_of(index)))
        functions.insert(functions.end(), plan->functions.begin(), plan->functions.end());
      if (needs_host(index)) parts_.push_back({index});
    }
    parts_.push_back({launches_.size()});
    load_all(gpu_, std::move(functions));
  }

  std::optional<Miss> run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                          std::byte* arena) override {
    const bool repeats = bindings_.bind(inputs, arena);
    arena_ = arena;
    for (Part& part : parts_) {
      if (!repeats) part.replay = nullptr;
    }
    int32_t status = 0;
    try {
      status = run_parts(repeats && program_.launch_seconds.empty());
    } catch (...) {
      context_.tasks = {};
      gpu_.wait();  // The next run reuses the pinned memory.
      throw;
    }
    if (bindings_.borrows()) gpu_.wait();
    if (status != 0) return explain(status - 1);
    bindings_.deliver(outputs);
    return std::nullopt;
  }

 private:
  /// The launches of one CUDA graph. They stop before launch `end`, which needs the host or is past
  /// the last.
  struct Part {
    size_t end;
    std::function<void()> replay{};
  };

  bool needs_host(size_t index) const {
    return launches_[index].op == ir::Op::HostCall || launches_[index].op == ir::Op::Send;
  }

  /// Builds the kernel for a Check, which tests bounds, or for a Guard, which compares bytes with
  /// the expected value.
  void add_check(size_t index) {
    const ir::Launch& launch = launches_[index];
    View seen = launch.inputs[0];
    const auto* bounds = std::get_if<ir::Bounds>(&launch.attributes);
    if (bounds == nullptr) {
      const auto size = static_cast<int64_t>(size_of(seen.dtype));
      seen = {seen.buffer, seen.offset * size, DType::UInt8, {seen.size() * size}, {1}};
    }
    Source source;
    std::vector arguments{source.array(status_view()),
                          source.number(static_cast<int64_t>(index) + 1),
                          source.number(seen.size()), source.array(seen)};
    if (bounds != nullptr) {
      arguments.insert(arguments.end(),
                       {source.real(bounds->lowest), source.real(bounds->highest)});
    } else {
      arguments.push_back(
          source.array({bindings_.expectation(guarded_.size()), 0, seen.dtype, {}, {}}));
      guarded_.push_back(index);
    }
    arguments.push_back(source.array(
        {bindings_.evidence(), 0, bounds != nullptr ? DType::Float64 : seen.dtype, {}, {}}));
    source.line("{}({});", bounds != nullptr ? "check" : "guard", listed(arguments));
    checks_[index] = std::make_unique<Plan>(context_, launch);
    checks_[index]->launch(source, {1, 1, threads_for(seen.size()), 1});
    reported_ = index + 1;
  }

  void queue_in_order() {
    for (const Task& task : context_.tasks.take(1, false)) task.queue();
  }

  void add_launch(size_t index) {
    using Clock = std::chrono::steady_clock;
    const auto finish = [&] {
      queue_in_order();
      gpu_.wait();
      return Clock::now();
    };
    const bool is_timed = !program_.launch_seconds.empty();
    const Clock::time_point start = is_timed ? finish() : Clock::time_point();
    checks_[index] ? checks_[index]->run({bindings_.addresses().data(), arena_, nullptr, 0})
                   : program_.run_kernel(index, bindings_.addresses(), arena_);
    if (is_timed)
      program_.launch_seconds[index] += std::chrono::duration<double>(finish() - start).count();
  }

  void add_launches(size_t first, size_t end) {
    void* const status = context_.status.get();
    if (first == 0) {
      context_.tasks.add([this, status] { gpu_.clear(status, sizeof(int32_t)); },
                         {{status, sizeof(int32_t), true}});
    }
    for (size_t index = first; index <= end; ++index) {
      if (index == reported_) {
        const auto report = [this, status] {
          bindings_.fetch_outputs();
          gpu_.fetch(context_.pinned_status.start(), status, sizeof(int32_t));
          gpu_.mark();
        };
        context_.tasks.add(report, {{status, sizeof(int32_t), false},
                                    {context_.outputs.start(),
                                     static_cast<int64_t>(context_.outputs.bytes), false}});
      }
      if (index < end) add_launch(index);
    }
  }

  /// Returns the status word. A graph is captured only once the addresses repeat, so by then the
  /// libraries have done their lazy initialization.
  int32_t run_parts(bool may_replay) {
    ir::BucketSender* sender = nullptr;
    size_t first = 0;
    for (Part& part : parts_) {
      if (!may_replay || !part.replay) add_launches(first, part.end);
      if (may_replay && !part.replay)
        part.replay = gpu_.capture(
            context_.tasks.take(context_.options.lanes ? kLanes : 1, context_.options.join));
      may_replay ? part.replay() : queue_in_order();
      if (part.end == launches_.size()) break;
      // Every check precedes the first Send.
      if (sender == nullptr) {
        int32_t status = 0;
        gpu_.download(&status, context_.status.get(), sizeof(status));
        if (status != 0) return status;
      }
      if (const auto* bucket = std::get_if<ir::GradientBucket>(&launches_[part.end].attributes)) {
        sender = bucket->sender;
        sender->send(bucket->bucket);
        sender->progress();
      } else {
        add_launch(part.end);
      }
      first = part.end + 1;
    }
    gpu_.wait_for_mark();
    return *static_cast<int32_t*>(context_.pinned_status.memory.get());
  }

  /// Downloads the value that made launch `index` fail. A check throws, and a guard gives a Miss.
  Miss explain(size_t index) {
    const ir::Launch& launch = launches_[index];
    const bool is_guard = launch.op == ir::Op::Guard;
    const Tensor found = is_guard ? Tensor(launch.inputs[0].dtype, launch.inputs[0].shape)
                                  : Tensor(DType::Float64, {});
    gpu_.download(found.data(), bindings_.addresses()[bindings_.evidence()], found.bytes());
    if (!is_guard) fail_check(launch, found.item());
    return {static_cast<size_t>(std::ranges::find(guarded_, index) - guarded_.begin()), found};
  }

  Context& context_;
  Gpu& gpu_;
  Program& program_;
  const std::vector<ir::Launch>& launches_;
  Bindings bindings_;
  std::vector<std::unique_ptr<Plan>> checks_;  // By launch. Null but for checks and guards.
  std::vector<size_t> guarded_;                // The launch of each guard.
  size_t reported_ = 0;                        // The first launch after all checks and outputs.
  std::vector<Part> parts_;
  std::byte* arena_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_executor(Context& context, Program& program) {
  return std::make_unique<GpuExecutor>(context, program);
}

}  // namespace onnxgrad::cuda
