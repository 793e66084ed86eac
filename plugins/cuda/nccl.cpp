// Implements Links with NCCL. Collectives run on their own stream, so that the all-reduce of
// gradients overlaps the rest of the backward pass.
#include <nccl.h>

#include "driver.hpp"

namespace onnxgrad::cuda {
namespace {

void check_nccl(ncclResult_t status, const char* call) {
  if (status != ncclSuccess)
    throw Error(std::string(call) + " failed: " + ncclGetErrorString(status) + " " +
                ncclGetLastError(nullptr));
}

class Nccl : public Links {
 public:
  Nccl(Stream stream, const std::string& group, int rank, int size)
      : main_(stream), stream_(make_stream(stream.context)), ready_(make_event(stream.context)) {
    ncclUniqueId id{};
    group.copy(id.internal, sizeof(id.internal));
    ncclComm_t made = nullptr;
    check_nccl(ncclCommInitRank(&made, size, id, rank), "ncclCommInitRank");
    // Unlike ncclCommDestroy, ncclCommAbort does not wait for the other ranks.
    communicator_ = owned(stream.context, made, ncclCommAbort);
  }

  void start_sum(void* memory, DType dtype, int64_t count) override {
    const Current current(main_.context);
    follow(stream_.get(), main_.handle, ready_.get());
    check_nccl(
        ncclAllReduce(memory, memory, count, dtype == DType::Float64 ? ncclFloat64 : ncclFloat32,
                      ncclSum, communicator_.get(), stream_.get()),
        "ncclAllReduce");
  }

  void start_broadcast(void* memory, size_t bytes, int root) override {
    const Current current(main_.context);
    follow(stream_.get(), main_.handle, ready_.get());
    check_nccl(
        ncclBroadcast(memory, memory, bytes, ncclUint8, root, communicator_.get(), stream_.get()),
        "ncclBroadcast");
  }

  bool is_done() override {
    const Current current(main_.context);
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator_.get(), &state), "ncclCommGetAsyncError");
    check_nccl(state, "an exchange among GPUs");
    const CUresult status = cuStreamQuery(stream_.get());
    if (status != CUDA_ERROR_NOT_READY) check(status, "cuStreamQuery");
    return status == CUDA_SUCCESS;
  }

 private:
  Stream main_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> ready_;
  std::shared_ptr<ncclComm> communicator_;
};

}  // namespace

std::string make_nccl_group() {
  ncclUniqueId id{};
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return {id.internal, sizeof(id.internal)};
}

std::unique_ptr<Links> join_nccl_group(Stream stream, const std::string& group, int rank,
                                       int size) {
  return std::make_unique<Nccl>(stream, group, rank, size);
}

}  // namespace onnxgrad::cuda
