// Opens a GPU through the plug-in, and dispatches each launch to the builder of its plan.
#include "cuda/cuda_device.hpp"

#include <charconv>
#include <mutex>

#include "core/platform/plugin.hpp"
#include "cuda/plan.hpp"
#include "passes/pipeline.hpp"
#include "runtime/replicas.hpp"

namespace onnxgrad::cuda {
namespace {

using ir::Op;

constexpr size_t kCounterBytes = kCounterSets * kCountersInSet * sizeof(int32_t);

/// Downloads the operands, runs a C++ function on the host, and uploads its results.
class HostCall : public Plan {
 public:
  HostCall(Context& shared, const ir::Launch& launch) : Plan(shared, launch), launch_(launch) {
    name = "host-call";
  }

  void run(const Frame& frame) override {
    std::vector<Tensor> operands, results;
    for (const View& view : launch_.inputs) {
      const Tensor& copy = operands.emplace_back(view.dtype, view.shape);
      context.gpu->download(copy.data(), frame.at(view), copy.bytes());
    }
    for (const View& view : launch_.outputs) results.emplace_back(view.dtype, view.shape);
    std::get<ir::HostFunction>(launch_.attributes)->kernel(operands, results);
    for (size_t i = 0; i < results.size(); ++i)
      context.gpu->upload(frame.at(launch_.outputs[i]), results[i].data(), results[i].bytes());
  }

 private:
  const ir::Launch& launch_;
};

/// Returns the name of the kernel.
std::string_view add_launch(Plan& plan, const ir::Launch& launch) {
  switch (launch.op) {
    case Op::Elementwise: add_expression(plan, launch.expression); return "expression";
    case Op::MatMul: add_matmul(plan, launch); return "gemm";
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return add_conv(plan, launch);
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: add_window(plan, launch); return "pool";
    case Op::Softmax:
    case Op::LogSoftmax:
    case Op::CrossEntropy: add_softmax(plan, launch); return "softmax";
    case Op::Recurrence:
    case Op::RecurrenceGrad: add_recurrence(plan, launch); return "recurrence";
    case Op::Attention:
    case Op::AttentionGrad: add_attention(plan, launch); return "attention";
    case Op::Gather:
    case Op::Scatter: add_indexing(plan, launch); return "gather-scatter";
    default: fail("internal error: the GPU has no kernel for {}", ir::name_of(launch.op));
  }
}

class CudaDevice : public Device {
 public:
  CudaDevice(const std::shared_ptr<Gpu>& gpu, const Device& host, const Options& options)
      : host_(host),
        context_{gpu, options, gpu->allocate(sizeof(int32_t)), gpu->allocate(kCounterBytes)} {
    gpu->clear(context_.counters.get(), kCounterBytes);
  }
  ~CudaDevice() override { DeviceCopy::sweep(); }

  std::string name() const override {
    return context_.gpu->name() + (context_.options.tf32 ? " with TF32" : "");
  }
  const Device& host() const override { return host_; }
  std::shared_ptr<void> allocate(size_t bytes) const override {
    return context_.gpu->allocate(bytes);
  }
  ir::Target target() const override {
    // These are the CPU's, as nothing has been timed on a GPU. No kernel here takes a prologue.
    return {.vector_floats = 16,
            .tiny_matmul = {64, 64, 256},
            .strided = {8, 16384},
            .min_prologue_size = kMaxElements,
            .takes_prologue = [](const ir::Launch& /*launch*/) { return false; }};
  }
  int workers() const override { return 1; }
  size_t slack() const override { return size_t{256} << 20; }

  std::unique_ptr<Kernel> prepare(const ir::Launch& launch, int /*workers*/) const override {
    if (launch.op == Op::HostCall) return std::make_unique<HostCall>(context_, launch);
    auto plan = std::make_unique<Plan>(context_, launch);
    plan->name = add_launch(*plan, launch);
    return plan;
  }

  std::unique_ptr<Executor> executor_for(Program& program) const override {
    return make_executor(context_, program);
  }

  std::unique_ptr<Links> link(Replicas& replicas) const override {
    Gpu& gpu = *context_.gpu;
    const std::vector<std::string> all = replicas.gather("comparing GPUs", gpu.identity());
    // NCCL refuses replicas that share a GPU.
    if (std::set(all.begin(), all.end()).size() < all.size()) return nullptr;
    const std::string group =
        replicas.gather("linking GPUs", replicas.rank() == 0 ? gpu.make_group() : "")[0];
    std::unique_ptr<Links> links = gpu.join(group, replicas.rank(), replicas.size());
    links->queue = context_.gpu;
    return links;
  }

 private:
  const Device& host_;
  mutable Context context_;
};

std::shared_ptr<Gpu> open_gpu(int ordinal, bool is_exact) {
  void* entry = nullptr;
  try {
    entry = plugin_entry("cuda");
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    if (cause.starts_with("libcuda.so")) fail("NVIDIA's driver is not installed ({})", cause);
    fail(
        "it needs the CUDA toolkit, cuDNN and NCCL, both where onnxgrad is built and where it runs "
        "({})",
        cause);
  }
  return std::shared_ptr<Gpu>(reinterpret_cast<OpenGpu>(entry)(ordinal, is_exact));
}

/// Parses an integer. Returns -1 unless the whole text is one.
int ordinal_in(std::string_view text) {
  int number = -1;
  const char* const end = text.data() + text.size();
  return std::from_chars(text.data(), end, number).ptr == end ? number : -1;
}

int local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* given = std::getenv(name)) return std::max(ordinal_in(given), 0);
  }
  return 0;
}

}  // namespace

std::shared_ptr<const Device> open_device(const std::string& name, const Device& host,
                                          const Options& options) {
  const int ordinal = name == "cuda"              ? local_rank()
                      : name.starts_with("cuda:") ? ordinal_in(name.substr(5))
                                                  : -1;
  if (ordinal < 0) fail("the devices are \"cpu\", \"cuda\", and such as \"cuda:1\"");
  Options chosen = options;
  const std::vector<std::string> skipped = ir::skipped_passes();
  for (const auto& [pass, is_on] :
       {std::pair("split-k", &chosen.split_k), {"join", &chosen.join}, {"lanes", &chosen.lanes}})
    *is_on = *is_on && !contains(skipped, pass);
  return std::make_shared<CudaDevice>(open_gpu(ordinal, name != "cuda"), host, chosen);
}

std::shared_ptr<Queue> lender(int ordinal) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::shared_ptr<Gpu>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Gpu>& gpu = all[ordinal];
  if (!gpu) gpu = open_gpu(ordinal, true);
  gpu->wait_for_others();
  return gpu;
}

}  // namespace onnxgrad::cuda
