// The interface that a backend (CPU or CUDA) implements: memory, a kernel for each launch, and an
// executor for a whole program.
#pragma once

#include "passes/target.hpp"
#include "runtime/links.hpp"

namespace onnxgrad {

class Program;
class Replicas;

/// The memory that one run of a kernel works with.
struct Frame {
  void* const* buffers;
  std::byte* shared_scratch;
  std::byte* worker_scratch;
  size_t worker_stride;  // Bytes from one worker's scratch to the next.

  template <class T = std::byte>
  T* at(const ir::View& view) const {
    void* start = static_cast<std::byte*>(buffers[view.buffer]) +
                  view.offset * static_cast<int64_t>(size_of(view.dtype));
    return static_cast<T*>(start);
  }
  std::byte* scratch_of(int worker) const { return worker_scratch + worker * worker_stride; }
};

/// One launch, prepared for its shapes. Running it allocates nothing, and only a host call can
/// fail.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Frame& frame) = 0;

  /// The algorithm's name, such as "winograd". Profiles, the report and dumps show it.
  std::string_view name;
  /// One candidate kernel that the device considered: why it did not apply, or its estimated
  /// cycles.
  struct Verdict {
    std::string_view kernel;
    std::variant<const char*, double> finding;
  };
  std::vector<Verdict> verdicts;
  /// The scratch that it needs: one block for all workers, and one for each.
  size_t shared_bytes = 0;
  size_t worker_bytes = 0;
};

/// Which guard failed, counted from the first, and the value that it saw.
struct Miss {
  size_t guard;
  Tensor found;
};

/// Runs one program: it gives the buffers addresses, calls the kernels, and carries out the
/// effects.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual std::optional<Miss> run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                  std::byte* arena) = 0;
};

/// The defaults are for a device that works in the host's memory.
class Device {
 public:
  virtual ~Device() = default;
  /// Devices of one name give the same bits.
  virtual std::string name() const { return "cpu"; }
  /// Where to fold constants.
  virtual const Device& host() const { return *this; }
  virtual std::shared_ptr<void> allocate(size_t bytes) const = 0;
  /// The same in place of a smaller block, whose contents are lost.
  virtual std::shared_ptr<void> allocate_over(std::shared_ptr<void> old, size_t bytes) const {
    old.reset();
    return allocate(bytes);
  }
  /// How many workers a kernel prepared now may use.
  virtual int workers() const = 0;
  /// Extra bytes that an arena may use to delay reuse, so that launches need not wait for one
  /// another's memory.
  virtual size_t slack() const { return 0; }
  virtual ir::Target target() const = 0;
  /// `launch` outlives the kernel.
  virtual std::unique_ptr<Kernel> prepare(const ir::Launch& launch, int workers) const = 0;
  virtual std::unique_ptr<Executor> executor_for(Program& program) const;
  /// Null if replicas must exchange through the host's memory. All call this together.
  virtual std::unique_ptr<Links> link(Replicas& /*replicas*/) const { return nullptr; }
};

}  // namespace onnxgrad
