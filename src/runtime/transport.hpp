// What replicas need from MPI. A plug-in gives it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace onnxgrad {

/// Each call starts a collective and returns. All replicas start the same ones on a lane, in the
/// same order. A failure of MPI itself ends all processes.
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

  /// Each replica is sent its range of `source`, and fills its range of `target`.
  virtual void all_to_all(const void* source, Ranges sent, void* target, Ranges received,
                          size_t element_bytes) = 0;
  /// Each replica's range of `memory` is copied to all others. This and the next are Gathering.
  virtual void all_gather(void* memory, Ranges ranges, size_t element_bytes) = 0;
  virtual void broadcast(void* memory, int bytes) = 0;
  /// Also moves things along.
  virtual bool is_done(Lane lane) = 0;

  /// Whether MPI's thread level lets the calling thread use it, beside threads that do not.
  virtual bool allows_this_thread() const = 0;
  /// Whether MPI has not been finalized.
  virtual bool is_open() const = 0;
  virtual void close() = 0;
  virtual void abort() = 0;
};

}  // namespace onnxgrad
