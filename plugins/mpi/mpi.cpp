// The MPI plug-in, which implements Transport with non-blocking collectives. Each lane has its own
// communicator. It is loaded on demand, so that the main library does not link MPI.
#include <mpi.h>

#include <array>
#include <deque>
#include <map>

#include "runtime/transport.hpp"

namespace onnxgrad {
namespace {

MPI_Datatype type_of(size_t bytes) {
  return bytes == 8   ? MPI_UINT64_T
         : bytes == 4 ? MPI_UINT32_T
         : bytes == 2 ? MPI_UINT16_T
                      : MPI_BYTE;
}

class Mpi : public Transport {
 public:
  Mpi() {
    int was_started = 0, provided = 0;
    MPI_Initialized(&was_started);
    owns_mpi_ = was_started == 0;
    if (owns_mpi_) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    for (MPI_Comm* group : {&lanes_[Scattering].group, &lanes_[Gathering].group, &fetching_}) {
      MPI_Comm_dup(MPI_COMM_WORLD, group);
      MPI_Comm_set_errhandler(*group, MPI_ERRORS_ARE_FATAL);
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_to_all(const void* source, Ranges sent, void* target, Ranges received,
                  size_t element_bytes) override {
    Queue& lane = lanes_[Scattering];
    Call& call = lane.calls.emplace_back(Call{std::move(sent), std::move(received)});
    MPI_Ialltoallv(source, call.sent.counts.data(), call.sent.starts.data(), type_of(element_bytes),
                   target, call.received.counts.data(), call.received.starts.data(),
                   type_of(element_bytes), lane.group, &call.request);
  }

  void all_gather(void* memory, Ranges ranges, size_t element_bytes) override {
    Queue& lane = lanes_[Gathering];
    Call& call = lane.calls.emplace_back(Call{{}, std::move(ranges)});
    MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, memory, call.received.counts.data(),
                    call.received.starts.data(), type_of(element_bytes), lane.group, &call.request);
  }

  void broadcast(void* memory, int bytes) override {
    Queue& lane = lanes_[Gathering];
    MPI_Ibcast(memory, bytes, MPI_BYTE, 0, lane.group, &lane.calls.emplace_back().request);
  }

  bool is_done(Lane lane) override {
    serve();
    return drain(lanes_[lane].calls);
  }

  void offer(int key, const void* memory, int count, size_t element_bytes) override {
    offers_[key] = {memory, count, type_of(element_bytes)};
  }

  // A replica answers in the order in which it is asked, so answers need no key.
  uint64_t fetch(int replica, int key, void* target, int count, size_t element_bytes) override {
    MPI_Irecv(target, count, type_of(element_bytes), replica, Answer, fetching_,
              &fetches_.emplace_back().request);
    Call& question = sends_.emplace_back(Call{{{key}, {}}, {}});
    MPI_Isend(question.sent.starts.data(), 1, MPI_INT, replica, Question, fetching_,
              &question.request);
    return ++tickets_;
  }

  bool has_arrived(uint64_t ticket) override {
    serve();
    drain(fetches_);
    return ticket + fetches_.size() <= tickets_;
  }

  bool allows_this_thread() const override {
    int level = 0, is_main = 0;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    return level >= MPI_THREAD_SERIALIZED || (level == MPI_THREAD_FUNNELED && is_main != 0);
  }
  bool is_open() const override { return is_usable(); }
  void close() override {
    if (owns_mpi_) MPI_Finalize();
  }
  void abort() override { MPI_Abort(MPI_COMM_WORLD, 1); }

  static bool is_usable() {
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    return has_ended == 0;
  }

 private:
  /// A pending call. It owns the counts and offsets, which MPI reads until it completes.
  struct Call {
    Ranges sent, received;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Queue {
    MPI_Comm group = MPI_COMM_NULL;
    std::deque<Call> calls;
  };
  struct Offer {
    const void* memory;
    int count;
    MPI_Datatype type;
  };
  enum Tag : uint8_t { Question, Answer };

  /// Removes the calls that have finished, up to the first that has not. Returns whether all have.
  static bool drain(std::deque<Call>& calls) {
    for (; !calls.empty(); calls.pop_front()) {
      int done = 0;
      MPI_Test(&calls.front().request, &done, MPI_STATUS_IGNORE);
      if (done == 0) return false;
    }
    return true;
  }

  /// Starts to answer the questions that have come.
  void serve() {
    while (!offers_.empty()) {
      int is_asked = 0, key = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, Question, fetching_, &is_asked, &status);
      if (is_asked == 0) break;
      MPI_Recv(&key, 1, MPI_INT, status.MPI_SOURCE, Question, fetching_, MPI_STATUS_IGNORE);
      const Offer& offer = offers_.at(key);
      MPI_Isend(offer.memory, offer.count, offer.type, status.MPI_SOURCE, Answer, fetching_,
                &sends_.emplace_back().request);
    }
    drain(sends_);
  }

  std::array<Queue, kLanes> lanes_;
  MPI_Comm fetching_ = MPI_COMM_NULL;
  std::map<int, Offer> offers_;
  std::deque<Call> fetches_, sends_;
  uint64_t tickets_ = 0;
  int rank_ = 0, size_ = 1;
  bool owns_mpi_;
};

}  // namespace
}  // namespace onnxgrad

#pragma GCC visibility push(default)
extern "C" const char onnxgrad_plugin_release[] = ONNXGRAD_VERSION;

/// Null if the program has finalized MPI.
extern "C" onnxgrad::Transport* onnxgrad_mpi() {
  return onnxgrad::Mpi::is_usable() ? new onnxgrad::Mpi : nullptr;
}
#pragma GCC visibility pop
