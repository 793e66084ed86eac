// cuDNN's graph interface. The real library also gets each descriptor that needs no GPU, and so
// checks its attributes and shapes. It also says which operations it has an engine for.
#include "dnn.hpp"

#include <cudnn.h>

#include <array>
#include <cstring>
#include <map>
#include <memory>

#define REAL_DNN(function) REAL("libcudnn.so.9", function)
#define CONV(name) CUDNN_ATTR_OPERATION_CONVOLUTION_##name
#define SDPA(name) CUDNN_ATTR_OPERATION_SDPA_FWD_##name##DESC

struct cudnnContext {
  CUstream stream = nullptr;
};

namespace stand_in {
namespace {

constexpr int64_t kDnnWorkspace = 3000;

/// Its properties, in cuDNN's own format.
constexpr std::string_view kH100 = R"(
  {"deviceVer":900, "multiProcessorCount":132, "warpSize":32, "maxSharedMemoryPerBlock":49152,
  "maxSharedMemoryPerBlockOptin":232448, "reservedSharedMemoryPerBlock":1024,
  "maxRegistersPerSM":65536, "maxCtasPerSM":32, "maxThreadsPerBlock":1024, "maxBlockSize":[1024,
  1024, 64], "maxThreadsPerSM":2048, "regsPerBlock":65536, "totalGlobalMem":85017493504,
  "smClockRateKHz":1980000, "l2CacheSize":52428800, "maxGridSize":[2147483647, 65535, 65535],
  "memClockRateKHz":2619000, "supportCoopLaunch":1, "pciDeviceId":0, "isTccDriver":0,
  "cudaDeviceId":0, "driverVer":13000, "deviceName":"NVIDIA H100 80GB HBM3", "maxClusterSize":8,
  "oversizedSharedMemoryPerBlock":0, "smCountOrigin":0, "memoryBusWidth":5120})";

struct Described {
  cudnnBackendDescriptorType_t type;
  cudnnBackendDescriptor_t real = nullptr;
  bool is_final = false;
  std::map<int, std::vector<int64_t>> attributes{};
  const Described* graph = nullptr;  // Of an engine and its configuration.
  int engine = 0;

  const Described& linked(int name) const {
    return *std::bit_cast<const Described*>(attributes.at(name)[0]);
  }
};

/// The heuristics name these in turn. The first is never fit, and the second refuses to be planned.
enum Engine : uint8_t { Racing, Refusing, OnTensorCores, Plain, kEngines };

Described& described(const void* descriptor) {
  return *static_cast<Described*>(const_cast<void*>(descriptor));
}

size_t size_of(cudnnBackendAttributeType_t kind) {
  if (kind == CUDNN_TYPE_BOOLEAN) return sizeof(bool);
  const bool is_long = kind == CUDNN_TYPE_INT64 || kind == CUDNN_TYPE_HANDLE ||
                       kind == CUDNN_TYPE_VOID_PTR || kind == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return is_long ? 8 : 4;
}

/// Whether the real library has an engine for an H100 that is deterministic and keeps its operands'
/// precision.
bool has_real_engine(const Described& graph, bool on_tensor_cores) {
  std::vector<std::shared_ptr<void>> owned;
  const auto make = [&](cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    REQUIRE(REAL_DNN(cudnnBackendCreateDescriptor)(type, &made) == CUDNN_STATUS_SUCCESS);
    return owned.emplace_back(made, REAL_DNN(cudnnBackendDestroyDescriptor)).get();
  };
  const auto set = REAL_DNN(cudnnBackendSetAttribute);
  const auto get = REAL_DNN(cudnnBackendGetAttribute);
  void* const device = make(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
  set(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, std::ssize(kH100),
      kH100.data());
  REQUIRE(REAL_DNN(cudnnBackendFinalize)(device) == CUDNN_STATUS_SUCCESS);
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    void* const heuristic = make(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    set(heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
        &graph.real);
    set(heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    set(heuristic, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
    if (REAL_DNN(cudnnBackendFinalize)(heuristic) != CUDNN_STATUS_SUCCESS) continue;
    int64_t count = 0;
    get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
        nullptr);
    std::vector<void*> configurations(count);
    for (void*& each : configurations) each = make(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    if (count == 0 || get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                          count, &count, configurations.data()) != CUDNN_STATUS_SUCCESS)
      continue;
    configurations.resize(count);
    for (void* configuration : configurations) {
      void* engine = make(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
      std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
      get(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count,
          &engine);
      if (get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
              std::ssize(notes), &count, notes.data()) != CUDNN_STATUS_SUCCESS)
        continue;
      const auto has = [&](auto note) {
        return std::count(notes.data(), notes.data() + count, note) > 0;
      };
      if (has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE) == on_tensor_cores &&
          !has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
          !has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) && !has(CUDNN_NUMERICAL_NOTE_FFT) &&
          !has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION))
        return true;
    }
  }
  return false;
}

Strided tensor_in(const Described& tensor, const Described& pack) {
  const std::vector<int64_t>& numbers = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto place =
      std::ranges::find(numbers, tensor.attributes.at(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]) -
      numbers.begin();
  const int64_t type = tensor.attributes.at(CUDNN_ATTR_TENSOR_DATA_TYPE)[0];
  Strided found{
      type == CUDNN_DATA_HALF       ? Type::Half
      : type == CUDNN_DATA_BFLOAT16 ? Type::Brain
                                    : Type::Float,
      std::bit_cast<void*>(pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(place)),
      tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
      tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES)};
  if (tensor.attributes.at(CUDNN_ATTR_TENSOR_IS_BY_VALUE)[0] == 0)
    found.require(tensor.attributes.at(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)[0]);
  return found;
}

std::function<void()> work_of(const Described& operation, const Described& pack, bool tf32) {
  const auto tensors = [&](std::initializer_list<int> names) {
    std::vector<Strided> found;
    for (const int name : names) {
      if (operation.attributes.contains(name))
        found.push_back(tensor_in(operation.linked(name), pack));
    }
    return found;
  };
  const auto convolution = [&](int name, const std::vector<Strided>& all, int written) {
    const auto& own = operation.linked(name).attributes;
    for (const Strided& each : all) REQUIRE(each.strides[1] == 1);
    REQUIRE(own.at(CUDNN_ATTR_CONVOLUTION_CONV_MODE)[0] == CUDNN_CROSS_CORRELATION);
    const Window window{own.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
                        own.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
                        own.at(CUDNN_ATTR_CONVOLUTION_DILATIONS)};
    count("convolutions");
    return [=] { convolve(window, all, written, tf32); };
  };
  switch (operation.type) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return convolution(CONV(FORWARD_CONV_DESC),
                         tensors({CONV(FORWARD_X), CONV(FORWARD_W), CONV(FORWARD_Y)}), 2);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return convolution(CONV(BWD_DATA_CONV_DESC),
                         tensors({CONV(BWD_DATA_DX), CONV(BWD_DATA_W), CONV(BWD_DATA_DY)}), 0);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return convolution(CONV(BWD_FILTER_CONV_DESC),
                         tensors({CONV(BWD_FILTER_X), CONV(BWD_FILTER_DW), CONV(BWD_FILTER_DY)}),
                         1);
    default:
      count("attentions");
      return [all = tensors({SDPA(Q), SDPA(K), SDPA(V), SDPA(O)}),
              scale = *static_cast<float*>(tensors({SDPA(SCALE)})[0].data)] { attend(all, scale); };
  }
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return Call(), *handle = new cudnnContext, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return Call(), delete handle, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* made) {
  *made = new Described{type};
  const bool needs_gpu =
      type >= CUDNN_BACKEND_ENGINE_DESCRIPTOR && type <= CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  return needs_gpu ? CUDNN_STATUS_SUCCESS
                   : REAL_DNN(cudnnBackendCreateDescriptor)(type, &described(*made).real);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  if (described(descriptor).real != nullptr)
    REAL_DNN(cudnnBackendDestroyDescriptor)(described(descriptor).real);
  delete &described(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t kind, int64_t count,
                                       const void* values) {
  Described& own = described(descriptor);
  REQUIRE(!own.is_final);
  std::vector<int64_t>& kept = own.attributes[name] = std::vector<int64_t>(count);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(&kept[i], static_cast<const char*>(values) + i * size_of(kind), size_of(kind));
  if (kind == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    REQUIRE(count == 1 && own.linked(name).is_final);
    values = &own.linked(name).real;
  }
  return own.real == nullptr || kind == CUDNN_TYPE_HANDLE
             ? CUDNN_STATUS_SUCCESS
             : REAL_DNN(cudnnBackendSetAttribute)(own.real, name, kind, count, values);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const Call call;
  Described& own = described(descriptor);
  own.is_final = true;
  if (own.real != nullptr) return REAL_DNN(cudnnBackendFinalize)(own.real);
  if (own.type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
  const Described& chosen = own.linked(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const bool refuses = chosen.engine == Refusing || is("no_libraries") ||
                       !has_real_engine(*chosen.graph, chosen.engine == OnTensorCores);
  return refuses ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t most, int64_t* count,
                                       void* values) {
  const Described& own = described(descriptor);
  const auto fill = [&](int64_t index, const Described* graph, int engine) {
    Described& filled = described(static_cast<void**>(values)[index]);
    filled = {filled.type, nullptr, true, {}, graph, engine};
  };
  REQUIRE(own.is_final);
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = kEngines;
    for (int i = 0; i < std::min(most, *count); ++i)
      fill(i, &own.linked(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH), i);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    fill(0, own.graph, own.engine);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = own.engine == Racing || own.engine == OnTensorCores ? 1 : 0;
    *static_cast<cudnnBackendNumericalNote_t*>(values) = own.engine == Racing
                                                             ? CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
                                                             : CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
  } else {
    REQUIRE(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
    *static_cast<int64_t*>(values) = kDnnWorkspace;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  const Call call;
  const Described& chosen = described(plan).linked(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  REQUIRE(chosen.engine >= OnTensorCores && described(pack).is_final);
  void* const workspace =
      std::bit_cast<void*>(described(pack).attributes.at(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)[0]);
  require_memory(workspace, kDnnWorkspace, 16);
  const auto work = work_of(chosen.graph->linked(CUDNN_ATTR_OPERATIONGRAPH_OPS), described(pack),
                            chosen.engine == OnTensorCores);
  if (is("dry")) return queue(handle->stream, [] {}), CUDNN_STATUS_SUCCESS;
  queue(handle->stream, [=] {
    std::memset(workspace, 0xFF, kDnnWorkspace);
    work();
  });
  return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
