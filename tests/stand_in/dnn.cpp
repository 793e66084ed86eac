// cuDNN's graph interface. The real library also gets each descriptor that needs no GPU, and so
// checks its attributes and shapes.
#include "dnn.hpp"

#include <cudnn.h>

#include <cstring>
#include <map>

#define REAL_DNN(function) REAL("libcudnn.so.9", function)
#define CONV(name) CUDNN_ATTR_OPERATION_CONVOLUTION_##name
#define SDPA(name) CUDNN_ATTR_OPERATION_SDPA_FWD_##name##DESC

struct cudnnContext {
  CUstream stream = nullptr;
};

namespace stand_in {
namespace {

constexpr int64_t kDnnWorkspace = 3000;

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

/// The engines here have no other convolution of mixed types than the gradient of a weight.
bool is_unsupported(const Described& operation) {
  const auto differ = [&](int a, int b) {
    return operation.attributes.contains(a) &&
           operation.linked(a).attributes.at(CUDNN_ATTR_TENSOR_DATA_TYPE) !=
               operation.linked(b).attributes.at(CUDNN_ATTR_TENSOR_DATA_TYPE);
  };
  return is("no_libraries") || differ(CONV(FORWARD_X), CONV(FORWARD_Y)) ||
         differ(CONV(BWD_DATA_DX), CONV(BWD_DATA_DY));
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
  const bool refuses = chosen.engine == Refusing ||
                       is_unsupported(chosen.graph->linked(CUDNN_ATTR_OPERATIONGRAPH_OPS));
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
  if (is("dry")) return CUDNN_STATUS_SUCCESS;
  queue(handle->stream, [=] {
    std::memset(workspace, 0xFF, kDnnWorkspace);
    work();
  });
  return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
