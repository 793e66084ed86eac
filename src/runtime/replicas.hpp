// The processes of a data-parallel run, and how they stay synchronized.
//
// Data is exchanged only right after a barrier, at which each replica sends its status and a
// `purpose` string that names the operation. A replica that fails reports that at the others' next
// barrier, whichever it is, and all raise an error. So a failure cannot deadlock the rest.
#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <string>

#include "onnxgrad/tensor.hpp"
#include "runtime/transport.hpp"

namespace onnxgrad {

class Replicas {
 public:
  /// The first call starts MPI.
  static Replicas& world();

  int rank() const { return transport_.rank(); }
  int size() const { return transport_.size(); }

  /// Runs `work`, and then a barrier. If `work` raises on one replica, this raises on all.
  void together(std::string_view purpose, const std::function<void()>& work);
  /// Whether the last failure was only of exceptions other than Error, such as for Ctrl-C.
  bool were_interrupted() const { return were_interrupted_; }

  // The rest is for use within `together`. All raise an error if their `purpose` strings differ.
  void barrier(std::string_view purpose);
  /// Returns each replica's text.
  std::vector<std::string> gather(std::string_view purpose, std::string_view text);
  /// Overwrites each block of `memory` with rank 0's.
  void broadcast(std::string_view purpose, const std::vector<std::span<char>>& memory);

  /// Refuses a thread or a process that may not use the transport now, and else reserves it.
  std::unique_lock<std::recursive_mutex> take_transport();
  Transport& transport() { return transport_; }
  /// Calls `is_done` until it holds. It ends all processes if that takes too long.
  void wait_until(const std::function<bool()>& is_done);
  void wait_for_gathering();

 private:
  enum class Status : uint8_t { Well, Failed, Interrupted, Leaving };

  explicit Replicas(Transport& transport);
  /// The barrier itself. Returns each replica's text, and sets `fault_` if a replica reports a
  /// failure or another purpose.
  std::vector<std::string> exchange_status(Status status, std::string_view purpose,
                                           std::string_view text);
  /// Reports this replica's failure at a barrier, unless all know of one already.
  void tell(Status status, std::string_view cause);
  /// Runs at exit: tells the others, and closes the transport.
  void leave();

  Transport& transport_;
  std::recursive_mutex mutex_;
  int process_;             // The process id at creation, to detect a forked child.
  double timeout_seconds_;  // The timeout, in seconds.
  std::string fault_;       // The failure that all replicas know of, or empty.
  bool were_interrupted_ = false, has_ended_ = false;
};

inline std::span<char> bytes_of(const Tensor& dense) { return {dense.data<char>(), dense.bytes()}; }

}  // namespace onnxgrad
