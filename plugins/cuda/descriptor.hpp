// An RAII wrapper for the backend descriptors of cuDNN's graph API, and cuDNN's error handling.
#pragma once

#include <cudnn.h>

#include "driver.hpp"

namespace onnxgrad::cuda {

/// Thrown for cuDNN's NOT_SUPPORTED statuses, so that callers can fall back on something else.
class Unsupported : public Error {
 public:
  using Error::Error;
};

inline void check_dnn(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  const std::string text =
      std::string(call) + " failed: " + cudnnGetErrorString(status) + " " + detail.data();
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) throw Unsupported(text);
  throw Error(text);
}

/// A shared handle to a descriptor. It keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Kind = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    check_dnn(cudnnBackendCreateDescriptor(type, &made), "cudnnBackendCreateDescriptor");
    own_ = {made, cudnnBackendDestroyDescriptor};
  }
  cudnnBackendDescriptor_t get() const { return own_.get(); }

  template <class T>
  Descriptor& set_all(Name name, Kind kind, std::span<const T> values) {
    check_dnn(cudnnBackendSetAttribute(get(), name, kind, std::ssize(values), values.data()),
              "cudnnBackendSetAttribute");
    return *this;
  }
  template <class T>
  Descriptor& set(Name name, Kind kind, const T& value) {
    return set_all<T>(name, kind, {&value, 1});
  }
  Descriptor& set(Name name, const std::vector<int64_t>& values) {
    return set_all<int64_t>(name, CUDNN_TYPE_INT64, values);
  }
  Descriptor& set(Name name, const Descriptor& other) {
    kept_.push_back(other);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.get());
  }
  Descriptor& finish() {
    check_dnn(cudnnBackendFinalize(get()), "cudnnBackendFinalize");
    return *this;
  }

  /// Reads up to `most` values of an attribute, and returns their count. If the values are
  /// descriptors, the caller must have created them.
  int64_t read(Name name, Kind kind, int64_t most, void* values) const {
    int64_t count = 0;
    check_dnn(cudnnBackendGetAttribute(get(), name, kind, most, &count, values),
              "cudnnBackendGetAttribute");
    return count;
  }

 private:
  std::vector<Descriptor> kept_;
  std::shared_ptr<void> own_;
};

}  // namespace onnxgrad::cuda
