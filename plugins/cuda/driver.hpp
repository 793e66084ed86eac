// Helpers for the CUDA driver API, and the functions that the plug-in's files give one another.
#pragma once

#include <cuda.h>

#include "cuda/gpu.hpp"
#include "onnxgrad/error.hpp"

namespace onnxgrad::cuda {

void check(CUresult status, const char* call);

/// A GPU's primary context, which other libraries in the process share, and a stream in it.
struct Stream {
  CUcontext context;
  CUstream handle;
};

/// Makes a context current while it lives, and then restores the caller's.
class Current {
 public:
  explicit Current(CUcontext context) { check(cuCtxPushCurrent(context), "cuCtxPushCurrent"); }
  ~Current() {
    CUcontext popped = nullptr;
    cuCtxPopCurrent(&popped);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
};

/// Wraps a handle in a shared_ptr that releases it with `context` current. Errors are ignored:
/// releasing can fail only once the context is lost, and then nothing is left to release.
template <class T, class Release>
std::shared_ptr<T> owned(CUcontext context, T* handle, Release release) {
  return {handle, [context, release](T* dying) {
            if (cuCtxPushCurrent(context) != CUDA_SUCCESS) return;
            release(dying);
            CUcontext popped = nullptr;
            cuCtxPopCurrent(&popped);
          }};
}

std::shared_ptr<CUstream_st> make_stream(CUcontext context);
std::shared_ptr<CUevent_st> make_event(CUcontext context);
/// Makes later work on `waiting` wait for the work queued so far on `other`.
void follow(CUstream waiting, CUstream other, CUevent event);

/// Loads libnvrtc-builtins from libnvrtc's folder. NVRTC itself calls dlopen with the bare name,
/// which in a Python package's folder finds only a library that is already loaded.
void load_nvrtc_builtins();
std::string describe_compiler(int architecture);
std::string compile_source(const std::string& source, int architecture);

// Call these with the context current. `handle` caches the library's handle, which is created on
// first use.
std::unique_ptr<Routine> make_routine(const MatmulSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle);
std::unique_ptr<Routine> make_routine(const ConvSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle);
std::unique_ptr<Routine> make_routine(const AttentionSpec& spec, Stream stream,
                                      std::shared_ptr<void>& handle);
std::string make_nccl_group();
std::unique_ptr<Links> join_nccl_group(Stream stream, const std::string& group, int rank, int size);

}  // namespace onnxgrad::cuda
