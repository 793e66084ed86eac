// The nonblocking communication that data-parallel replicas need. The MPI plug-in implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace onnxgrad {

/// Each call starts a collective and returns. A lane is an independent sequence of collectives:
/// Scattering for `all_to_all`, and Gathering for the others. All replicas must start the same ones
/// on a lane, in the same order. A failure of MPI itself ends all processes.
class Transport {
 public:
  enum Lane : uint8_t { Scattering, Gathering, kLanes };
  /// For each replica, in elements.
  struct Ranges {
    std::vector<int> starts, counts;
  };

  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sends range `sent[r]` of `source` to replica r, and receives from r into `received[r]` of
  /// `target`.
  virtual void all_to_all(const void* source, Ranges sent, void* target, Ranges received,
                          size_t element_bytes) = 0;
  /// Copies each replica's range of `memory` to all others, in place.
  virtual void all_gather(void* memory, Ranges ranges, size_t element_bytes) = 0;
  /// From rank 0.
  virtual void broadcast(void* memory, int bytes) = 0;
  /// Whether the lane's collectives have all finished. Polling also drives MPI's progress.
  virtual bool is_done(Lane lane) = 0;

  // Reading another replica's memory, which needs only that it polls for anything.

  /// Lets the others fetch `count` elements under `key`.
  virtual void offer(int key, const void* memory, int count, size_t element_bytes) = 0;
  /// Starts to copy what `replica` offers, and returns a ticket for `has_arrived`.
  virtual uint64_t fetch(int replica, int key, void* target, int count, size_t element_bytes) = 0;
  virtual bool has_arrived(uint64_t ticket) = 0;

  /// Whether MPI's thread level lets the calling thread use it, beside threads that do not.
  virtual bool allows_this_thread() const = 0;
  /// Whether MPI has not been finalized.
  virtual bool is_open() const = 0;
  virtual void close() = 0;
  virtual void abort() = 0;
};

}  // namespace onnxgrad
