// The CPU's executor: a loop over the launches that calls kernels and carries out the effects.
#include <chrono>

#include "core/convert.hpp"
#include "runtime/pin_window.hpp"
#include "runtime/program.hpp"

namespace onnxgrad {
namespace {

void check_all(const ir::Launch& launch, const Frame& frame) {
  const auto& bounds = std::get<ir::Bounds>(launch.attributes);
  const ir::View& view = launch.inputs[0];
  std::array<double, 256> values;
  for (int64_t done = 0; done < view.size(); done += std::ssize(values)) {
    const int64_t count = std::min<int64_t>(view.size() - done, std::ssize(values));
    load_elements(view.dtype, advance(frame.at(view), done, size_of(view.dtype)), 1, count,
                  values.data());
    for (const double value : std::span(values).first(count)) {
      if (!(value >= bounds.lowest && value <= bounds.highest)) fail_check(launch, value);
    }
  }
}

/// Downloads what is newer on a GPU, but leaves paging to the launch that needs the elements.
void* address_of(const Tensor& stored) {
  DeviceCopy::bring_home(stored, true);
  return const_cast<void*>(DeviceCopy::identity_of(stored));
}

class HostExecutor : public Executor {
 public:
  explicit HostExecutor(Program& program)
      : program_(program), uses_(pageable_uses(program.schedule())) {
    for (const ir::Buffer& buffer : program.schedule().buffers) {
      if (buffer.kind != ir::Buffer::Temporary && buffer.kind != ir::Buffer::Constant)
        varying_.push_back(static_cast<int>(addresses_.size()));
      addresses_.push_back(address_of(buffer.tensor));
    }
  }

  std::optional<Miss> run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                          std::byte* arena) override {
    using Clock = std::chrono::steady_clock;
    bind(inputs, outputs, arena);
    std::vector<double>& seconds = program_.launch_seconds;
    const std::vector<ir::Launch>& launches = program_.schedule().launches;
    const Frame frame{addresses_.data(), nullptr, nullptr, 0};
    size_t guard = 0;
    ir::BucketSender* sender = nullptr;
    std::optional<PinWindow> pins;
    if (Pageable::are_any_out()) pins.emplace(uses_);
    for (size_t index = 0; index < launches.size(); ++index) {
      const Clock::time_point start = seconds.empty() ? Clock::time_point() : Clock::now();
      const ir::Launch& launch = launches[index];
      if (pins) pins->advance_to(index);
      if (!ir::is_effect(launch.op)) {
        program_.run_kernel(index, addresses_, arena);
      } else if (const auto* bucket = std::get_if<ir::GradientBucket>(&launch.attributes)) {
        sender = bucket->sender;
        sender->send(bucket->bucket);
      } else if (launch.op == ir::Op::Check) {
        check_all(launch, frame);
      } else if (const ir::View& view = launch.inputs[0];
                 !holds(program_.guards()[guard++], frame.at(view))) {
        return Miss{guard - 1,
                    Tensor(view.dtype, view.shape, view.strides, frame.at(view)).clone()};
      }
      if (sender != nullptr) sender->progress();
      if (!seconds.empty())
        seconds[index] += std::chrono::duration<double>(Clock::now() - start).count();
    }
    return std::nullopt;
  }

 private:
  void bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs, std::byte* arena) {
    for (const auto& [buffer, offset] : program_.memory_plan().buffers)
      addresses_[buffer] = arena + offset;
    for (const int index : varying_) {
      const ir::Buffer& buffer = program_.schedule().buffers[index];
      addresses_[index] =
          buffer.kind == ir::Buffer::State
              ? address_of(buffer.tensor)
              : (buffer.kind == ir::Buffer::Input ? inputs : outputs)[buffer.slot].data();
    }
  }

  Program& program_;
  std::vector<PageableUse> uses_;
  std::vector<int> varying_;  // Inputs, outputs and state, which each run binds again.
  std::vector<void*> addresses_;
};

}  // namespace

std::unique_ptr<Executor> Device::executor_for(Program& program) const {
  return std::make_unique<HostExecutor>(program);
}

}  // namespace onnxgrad
