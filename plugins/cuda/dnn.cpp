// Convolution and attention through cuDNN, each as a graph of one operation. The engine is the
// first in the heuristics' ranking whose numerical notes are acceptable. Nothing is autotuned, so
// no choice depends on timing.
#include <numeric>

#include "descriptor.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kLargestDnnWorkspace = int64_t{1} << 30;

using Notes = std::vector<cudnnBackendNumericalNote_t>;

/// Tensors are numbered from 1, in the order of the operands.
Descriptor tensor_of(const Operand& operand, size_t index, bool is_by_value = false) {
  const cudnnDataType_t type = operand.dtype == DType::Float16    ? CUDNN_DATA_HALF
                               : operand.dtype == DType::BFloat16 ? CUDNN_DATA_BFLOAT16
                                                                  : CUDNN_DATA_FLOAT;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, operand.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, operand.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, static_cast<int64_t>(index + 1))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64,
           static_cast<int64_t>(is_by_value ? sizeof(float) : kDeviceAlignment))
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, is_by_value)
      .finish();
}

/// Whether the configuration's engine has none of the `forbidden` numerical notes.
bool is_free_of(const Descriptor& configuration, const Notes& forbidden) try {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t filled = engine.get();
  configuration.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &filled);
  Notes notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                           std::ssize(notes), notes.data()));
  return std::ranges::find_first_of(notes, forbidden) == notes.end();
} catch (const Unsupported&) {
  return false;
}

std::vector<Descriptor> configurations_in(const Descriptor& heuristic) {
  const int64_t count =
      heuristic.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  std::vector<Descriptor> all;
  std::vector<cudnnBackendDescriptor_t> filled;
  for (int64_t i = 0; i < count; ++i)
    filled.push_back(all.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get());
  if (count == 0) return all;
  const int64_t found = heuristic.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                       count, filled.data());
  all.erase(all.begin() + std::min(found, count), all.end());
  return all;
}

class Engine : public Routine {
 public:
  /// `scale`, if given, is passed by value as one more tensor after the operands.
  Engine(Stream stream, std::shared_ptr<void>& handle, std::optional<float> scale)
      : stream_(stream), scale_(scale) {
    if (!handle) {
      cudnnHandle_t made = nullptr;
      check_dnn(cudnnCreate(&made), "cudnnCreate");
      handle = owned(stream.context, made, cudnnDestroy);
    }
    handle_ = std::static_pointer_cast<cudnnContext>(handle);
    check_dnn(cudnnSetStream(handle_.get(), stream.handle), "cudnnSetStream");
  }

  /// Picks a deterministic engine without the `forbidden` notes. Returns false if there is none.
  bool choose(const Descriptor& operation, Notes forbidden) {
    forbidden.insert(forbidden.end(), {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
                                       CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS});
    Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_.get())
        .finish();
    return try_mode(graph, CUDNN_HEUR_MODE_A, forbidden) ||
           try_mode(graph, CUDNN_HEUR_MODE_FALLBACK, forbidden);
  }

  void run(std::span<void* const> operands, void* workspace) override {
    const Current current(stream_.context);
    std::vector<void*> addresses(operands.begin(), operands.end());
    if (scale_) addresses.push_back(&*scale_);
    std::vector<int64_t> numbers(addresses.size());
    std::iota(numbers.begin(), numbers.end(), 1);
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set_all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, numbers)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
        .finish();
    check_dnn(cudnnBackendExecute(handle_.get(), plan_->get(), pack.get()), "cudnnBackendExecute");
  }

 private:
  bool try_mode(const Descriptor& graph, cudnnBackendHeurMode_t mode, const Notes& forbidden) try {
    heuristic_.emplace(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
        .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .finish();
    return std::ranges::any_of(configurations_in(*heuristic_), [&](const Descriptor& each) {
      return is_free_of(each, forbidden) && try_plan(each);
    });
  } catch (const Unsupported&) {
    return false;
  }

  bool try_plan(const Descriptor& configuration) {
    plan_.emplace(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
        .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
    // An engine that the heuristics propose may still fail to finalize, with any status.
    if (cudnnBackendFinalize(plan_->get()) != CUDNN_STATUS_SUCCESS) return false;
    int64_t bytes = 0;
    plan_->read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
    workspace_bytes = bytes;
    return bytes <= kLargestDnnWorkspace;
  }

  Stream stream_;
  std::optional<float> scale_;
  std::shared_ptr<cudnnContext> handle_;
  std::optional<Descriptor> heuristic_, plan_;
};

/// cuDNN's descriptor type and attribute names for one pass of a convolution.
struct PassNames {
  cudnnBackendDescriptorType_t type;
  Descriptor::Name alpha, beta, window;
  std::array<Descriptor::Name, 3> operands;
};

#define ONNXGRAD_NAMED(pass, name) CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##name
#define ONNXGRAD_PASS(type, pass, x, w, y)                                                \
  {                                                                                       \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##type##_DESCRIPTOR, ONNXGRAD_NAMED(pass, ALPHA), \
        ONNXGRAD_NAMED(pass, BETA), ONNXGRAD_NAMED(pass, CONV_DESC), {                    \
      ONNXGRAD_NAMED(pass, x), ONNXGRAD_NAMED(pass, w), ONNXGRAD_NAMED(pass, y)           \
    }                                                                                     \
  }
constexpr PassNames kForward ONNXGRAD_PASS(FORWARD, FORWARD, X, W, Y);
constexpr PassNames kDataGradient ONNXGRAD_PASS(BACKWARD_DATA, BWD_DATA, DX, W, DY);
constexpr PassNames kWeightGradient ONNXGRAD_PASS(BACKWARD_FILTER, BWD_FILTER, X, DW, DY);

}  // namespace

std::unique_ptr<Routine> make_routine(const ConvSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle) try {
  const PassNames& names = spec.pass == ir::Op::Conv           ? kForward
                           : spec.pass == ir::Op::ConvDataGrad ? kDataGradient
                                                               : kWeightGradient;
  auto engine = std::make_unique<Engine>(stream, handle, std::nullopt);
  // cuDNN infers the group count from the shapes.
  Descriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR), operation(names.type);
  window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{std::ssize(spec.strides)})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, spec.pads_before)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, spec.pads_after)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, spec.dilations)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, spec.strides)
      .finish();
  for (size_t i = 0; i < spec.operands.size(); ++i)
    operation.set(names.operands[i], tensor_of(spec.operands[i], i));
  operation.set(names.window, window)
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
      .finish();
  Notes forbidden{CUDNN_NUMERICAL_NOTE_FFT};
  if (spec.direct) forbidden.push_back(CUDNN_NUMERICAL_NOTE_WINOGRAD);
  if (!spec.half_sums) forbidden.push_back(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
  if (spec.operands[0].dtype == DType::Float32 && !spec.tf32)
    forbidden.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  return engine->choose(operation, forbidden) ? std::move(engine) : nullptr;
} catch (const Unsupported&) {
  return nullptr;
}

std::unique_ptr<Routine> make_routine(const AttentionSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle) try {
  constexpr std::array kNames{
      CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
      CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC};
  auto engine = std::make_unique<Engine>(stream, handle, spec.scale);
  Descriptor operation(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
  for (size_t i = 0; i < kNames.size(); ++i)
    operation.set(kNames[i], tensor_of(spec.operands[i], i));
  operation
      .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
           tensor_of({DType::Float32, {1, 1, 1, 1}, {1, 1, 1, 1}}, kNames.size(), true))
      .finish();
  return engine->choose(operation, {}) ? std::move(engine) : nullptr;
} catch (const Unsupported&) {
  return nullptr;
}

}  // namespace onnxgrad::cuda
