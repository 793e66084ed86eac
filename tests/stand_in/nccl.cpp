// NCCL's collectives, through MPI.
#include <mpi.h>
#include <nccl.h>

#include <cstring>

#include "stand_in.hpp"

struct ncclComm {
  MPI_Comm group;
};

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  for (size_t i = 0; i < sizeof(id->internal); ++i) id->internal[i] = static_cast<char>(i);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int, ncclUniqueId id, int rank) {
  const Call call;
  ncclUniqueId expected;
  ncclGetUniqueId(&expected);
  REQUIRE(std::memcmp(id.internal, expected.internal, sizeof(id.internal)) == 0 && !is("one_gpu"));
  MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &(*made = new ncclComm)->group);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) { return delete communicator, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* source, void* target, size_t size, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm_t communicator, cudaStream_t stream) {
  const Call call;
  REQUIRE(source == target && how == ncclSum && (type == ncclFloat32 || type == ncclFloat64));
  require_memory(target, size * (type == ncclFloat32 ? 4 : 8));
  count("sums");
  queue(stream, [=] {
    MPI_Allreduce(MPI_IN_PLACE, target, static_cast<int>(size),
                  type == ncclFloat32 ? MPI_FLOAT : MPI_DOUBLE, MPI_SUM, communicator->group);
  });
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t size, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
  const Call call;
  REQUIRE(source == target && type == ncclUint8);
  require_memory(target, size);
  queue(stream,
        [=] { MPI_Bcast(target, static_cast<int>(size), MPI_BYTE, root, communicator->group); });
  return ncclSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
