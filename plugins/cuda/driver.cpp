// The CUDA plug-in's entry point. It implements Gpu with the driver API: memory, streams, graph
// capture and modules.
#include "driver.hpp"

#include <algorithm>

namespace onnxgrad::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

CUdeviceptr on_gpu(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

class DriverGpu : public Gpu {
 public:
  explicit DriverGpu(int ordinal) : ordinal_(ordinal) {
    check(cuDeviceGet(&device_, ordinal), "cuDeviceGet");
    architecture_ = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (architecture_ < kOldestArchitecture)
      throw Error(DriverGpu::name() + " is too old: it needs compute capability 8.0 or higher");
    // The context is never released, since loaded kernels stay until the process ends.
    check(cuDevicePrimaryCtxRetain(&context_, device_), "cuDevicePrimaryCtxRetain");
    const Current current(context_);
    stream_ = make_stream(context_);
    side_ = make_stream(context_);
    sent_ = make_event(context_);
    mark_ = make_event(context_);
  }

  int ordinal() const override { return ordinal_; }
  int architecture() const override { return architecture_; }
  int64_t processors() const override {
    return attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  }
  int64_t most_shared_bytes() const override {
    return attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  }
  std::string name() const override {
    std::array<char, 256> text{};
    check(cuDeviceGetName(text.data(), text.size() - 1, device_), "cuDeviceGetName");
    return text.data();
  }
  std::string identity() const override {
    CUuuid id{};
    check(cuDeviceGetUuid(&id, device_), "cuDeviceGetUuid");
    return {id.bytes, sizeof(id.bytes)};
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const Current current(context_);
    CUdeviceptr address = 0;
    const CUresult status = cuMemAlloc(&address, std::max<size_t>(bytes, 1));
    if (status == CUDA_ERROR_OUT_OF_MEMORY) {
      size_t free = 0, total = 0;
      check(cuMemGetInfo(&free, &total), "cuMemGetInfo");
      throw Error("out of memory on " + name() + ": cannot allocate " +
                  std::to_string(bytes >> 20) + " MiB, with " + std::to_string(free >> 20) +
                  " of " + std::to_string(total >> 20) +
                  " MiB free. Try a smaller batch, memory_limit, or a lower precision");
    }
    check(status, "cuMemAlloc");
    return owned(context_, reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
                 [](void* dying) { cuMemFree(on_gpu(dying)); });
  }
  std::shared_ptr<void> allocate_pinned(size_t bytes) override {
    const Current current(context_);
    void* address = nullptr;
    check(cuMemAllocHost(&address, std::max<size_t>(bytes, 1)), "cuMemAllocHost");
    return owned(context_, address, cuMemFreeHost);
  }

  void upload(void* target, const void* source, size_t bytes) override {
    const Current current(context_);
    if (bytes > 0)
      check(cuMemcpyHtoDAsync(on_gpu(target), source, bytes, stream_.get()), "cuMemcpyHtoDAsync");
    wait();
  }
  void download(void* target, const void* source, size_t bytes) override {
    fetch(target, source, bytes);
    wait();
  }
  void fetch(void* pinned, const void* source, size_t bytes) override {
    const Current current(context_);
    if (bytes > 0)
      check(cuMemcpyDtoHAsync(pinned, on_gpu(source), bytes, stream_.get()), "cuMemcpyDtoHAsync");
  }
  void send(void* target, void* staged, const void* pinned, size_t bytes) override {
    if (bytes == 0) return;
    const Current current(context_);
    check(cuMemcpyHtoDAsync(on_gpu(staged), pinned, bytes, side_.get()), "cuMemcpyHtoDAsync");
    follow(stream_.get(), side_.get(), sent_.get());
    copy(target, staged, bytes);
  }
  void copy(void* target, const void* source, size_t bytes) override {
    const Current current(context_);
    check(cuMemcpyDtoDAsync(on_gpu(target), on_gpu(source), bytes, stream_.get()),
          "cuMemcpyDtoDAsync");
  }
  void clear(void* target, size_t bytes) override {
    const Current current(context_);
    check(cuMemsetD8Async(on_gpu(target), 0, bytes, stream_.get()), "cuMemsetD8Async");
  }

  void wait() override {
    const Current current(context_);
    check(cuStreamSynchronize(stream_.get()), "cuStreamSynchronize");
  }
  void wait_for_others() override {
    const Current current(context_);
    check(cuStreamSynchronize(CU_STREAM_LEGACY), "cuStreamSynchronize");
  }
  void mark() override {
    const Current current(context_);
    // Without the external flag, capture would treat the event as a dependency, and the graph would
    // not record it.
    const unsigned flags = is_capturing_ ? CU_EVENT_RECORD_EXTERNAL : CU_EVENT_RECORD_DEFAULT;
    check(cuEventRecordWithFlags(mark_.get(), stream_.get(), flags), "cuEventRecordWithFlags");
  }
  void wait_for_mark() override {
    const Current current(context_);
    check(cuEventSynchronize(mark_.get()), "cuEventSynchronize");
  }

  std::function<void()> capture(std::span<const Task> tasks) override {
    const Current current(context_);
    // In this mode, other threads may go on allocating and waiting.
    check(cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
          "cuStreamBeginCapture");
    is_capturing_ = true;
    std::exception_ptr failure;
    try {
      add_to_graph(tasks);
    } catch (...) {
      failure = std::current_exception();
    }
    is_capturing_ = false;
    CUgraph captured = nullptr;
    const CUresult status = cuStreamEndCapture(stream_.get(), &captured);
    const auto graph = status == CUDA_SUCCESS ? owned(context_, captured, cuGraphDestroy) : nullptr;
    if (failure) std::rethrow_exception(failure);
    check(status, "cuStreamEndCapture");
    CUgraphExec made = nullptr;
    check(cuGraphInstantiateWithFlags(&made, graph.get(), 0), "cuGraphInstantiateWithFlags");
    return [this, runnable = owned(context_, made, cuGraphExecDestroy)] {
      const Current launching(context_);
      check(cuGraphLaunch(runnable.get(), stream_.get()), "cuGraphLaunch");
    };
  }

  std::string compiler() const override { return describe_compiler(architecture_); }
  std::string compile(const std::string& source) const override {
    return compile_source(source, architecture_);
  }
  void* load(const std::string& binary, const std::string& name) override {
    const Current current(context_);
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    check(cuModuleLoadData(&module, binary.data()), "cuModuleLoadData");
    check(cuModuleGetFunction(&function, module, name.c_str()), "cuModuleGetFunction");
    return function;
  }
  void launch(void* function, const Grid& grid, int64_t* words) override {
    const Current current(context_);
    auto* const kernel = static_cast<CUfunction>(function);
    if (grid.shared_bytes > 0) {
      check(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               static_cast<int>(grid.shared_bytes)),
            "cuFuncSetAttribute");
    }
    const auto narrow = [](int64_t size) { return static_cast<unsigned>(size); };
    void* argument = words;
    check(cuLaunchKernel(kernel, narrow(grid.blocks_x), narrow(grid.blocks_y), narrow(grid.jobs),
                         narrow(grid.threads_x), narrow(grid.threads_y), 1,
                         narrow(grid.shared_bytes), stream_.get(), &argument, nullptr),
          "cuLaunchKernel");
  }

  std::unique_ptr<Routine> routine(const MatmulSpec& spec) override { return routine(spec, blas_); }
  std::unique_ptr<Routine> routine(const ConvSpec& spec) override { return routine(spec, dnn_); }
  std::unique_ptr<Routine> routine(const AttentionSpec& spec) override {
    return routine(spec, dnn_);
  }

  std::string make_group() override { return make_nccl_group(); }
  std::unique_ptr<Links> join(const std::string& group, int rank, int size) override {
    const Current current(context_);
    return join_nccl_group({context_, stream_.get()}, group, rank, size);
  }

 private:
  /// Captures all tasks from one stream. Resetting the stream's capture dependencies before each
  /// task gives the graph the tasks' own edges, instead of a chain.
  void add_to_graph(std::span<const Task> tasks) {
    std::vector<std::vector<CUgraphNode>> ends;  // The final nodes of each task.
    for (const Task& task : tasks) {
      std::vector<CUgraphNode> before;
      for (const int earlier : task.after)
        before.insert(before.end(), ends[earlier].begin(), ends[earlier].end());
      std::ranges::sort(before);
      before.erase(std::unique(before.begin(), before.end()), before.end());
      check(cuStreamUpdateCaptureDependencies_v2(stream_.get(), before.data(), nullptr,
                                                 before.size(), CU_STREAM_SET_CAPTURE_DEPENDENCIES),
            "cuStreamUpdateCaptureDependencies");
      task.queue();
      CUstreamCaptureStatus status{};
      const CUgraphNode* nodes = nullptr;
      const CUgraphEdgeData* edges = nullptr;
      size_t count = 0;
      check(cuStreamGetCaptureInfo_v3(stream_.get(), &status, nullptr, nullptr, &nodes, &edges,
                                      &count),
            "cuStreamGetCaptureInfo");
      ends.emplace_back(nodes, nodes + count);
    }
  }
  int attribute(CUdevice_attribute which) const {
    int value = 0;
    check(cuDeviceGetAttribute(&value, which, device_), "cuDeviceGetAttribute");
    return value;
  }
  template <class Spec>
  std::unique_ptr<Routine> routine(const Spec& spec, std::shared_ptr<void>& handle) {
    const Current current(context_);
    return make_routine(spec, {context_, stream_.get()}, handle);
  }

  int ordinal_, architecture_ = 0;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::shared_ptr<CUstream_st> stream_, side_;  // `side_` uploads the inputs.
  std::shared_ptr<CUevent_st> sent_, mark_;
  std::shared_ptr<void> blas_, dnn_;
  bool is_capturing_ = false;
};

int count_gpus() {
  int version = 0, count = 0;
  check(cuDriverGetVersion(&version), "cuDriverGetVersion");
  if (version / 1000 < CUDA_VERSION / 1000) {
    throw Error("NVIDIA's driver is for CUDA " + std::to_string(version / 1000) +
                ", but this build needs one for CUDA " + std::to_string(CUDA_VERSION / 1000));
  }
  if (const CUresult status = cuInit(0); status != CUDA_ERROR_NO_DEVICE) {
    check(status, "cuInit");
    check(cuDeviceGetCount(&count), "cuDeviceGetCount");
  }
  if (count == 0) throw Error("NVIDIA's driver finds no GPU");
  return count;
}

}  // namespace

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  if (cuGetErrorString(status, &text) != CUDA_SUCCESS) text = "an unknown error";
  throw Error(std::string(call) + " failed: " + text + " (" + std::to_string(status) + ")");
}

std::shared_ptr<CUstream_st> make_stream(CUcontext context) {
  CUstream stream = nullptr;
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  return owned(context, stream, cuStreamDestroy);
}

std::shared_ptr<CUevent_st> make_event(CUcontext context) {
  CUevent event = nullptr;
  check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  return owned(context, event, cuEventDestroy);
}

void follow(CUstream waiting, CUstream other, CUevent event) {
  check(cuEventRecordWithFlags(event, other, CU_EVENT_RECORD_DEFAULT), "cuEventRecordWithFlags");
  check(cuStreamWaitEvent(waiting, event, CU_EVENT_WAIT_DEFAULT), "cuStreamWaitEvent");
}

}  // namespace onnxgrad::cuda

#pragma GCC visibility push(default)
extern "C" const char onnxgrad_plugin_release[] = ONNXGRAD_VERSION;

extern "C" onnxgrad::cuda::Gpu* onnxgrad_cuda(int ordinal, bool is_exact) {
  const int count = onnxgrad::cuda::count_gpus();
  if (is_exact && ordinal >= count)
    throw onnxgrad::Error("the last GPU is cuda:" + std::to_string(count - 1));
  onnxgrad::cuda::load_nvrtc_builtins();
  return new onnxgrad::cuda::DriverGpu(ordinal % count);
}
#pragma GCC visibility pop
