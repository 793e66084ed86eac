// The processes of one run, and how they stay in step.
//
// They exchange data only right after they have met. A replica that fails tells the others at their
// next meeting, whichever that is, and all raise. So none waits for one that will never come.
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

  /// Runs `work`, and meets. If it raises on one replica, this raises on all.
  void together(std::string_view purpose, const std::function<void()>& work);
  /// Whether the last failure was only of exceptions other than Error, such as for Ctrl-C.
  bool were_interrupted() const { return were_interrupted_; }

  // The rest is for use within `together`. Replicas that come with different purposes raise.
  void barrier(std::string_view purpose);
  /// Returns each replica's text.
  std::vector<std::string> gather(std::string_view purpose, std::string_view text);
  /// Those of rank 0 replace the others'.
  void broadcast(std::string_view purpose, const std::vector<std::span<char>>& memory);

  Transport& transport() { return transport_; }
  /// Calls `is_done` until it holds. It ends all processes if that takes too long.
  void wait_until(const std::function<bool()>& is_done);
  void wait_for_gathering();

 private:
  enum class Status : uint8_t { Well, Failed, Interrupted, Leaving };

  explicit Replicas(Transport& transport);
  /// Returns each replica's text, and sets `fault_` if not all is well.
  std::vector<std::string> convene(Status status, std::string_view purpose, std::string_view text);
  void tell(Status status, std::string_view cause);
  void leave();

  Transport& transport_;
  std::recursive_mutex mutex_;
  int process_;
  double patience_;    // In seconds.
  std::string fault_;  // That all know of.
  bool were_interrupted_ = false, has_ended_ = false;
};

inline std::span<char> bytes_of(const Tensor& dense) { return {dense.data<char>(), dense.bytes()}; }

}  // namespace onnxgrad
