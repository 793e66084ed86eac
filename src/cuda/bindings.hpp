// Gives each buffer of a program its address on the GPU, and transfers inputs and outputs. State
// and large constants use device copies of their tensors. Small constants are packed into one
// allocation, and so are the inputs and the outputs, which then move in one transfer each.
#pragma once

#include "cuda/context.hpp"
#include "runtime/program.hpp"

namespace onnxgrad::cuda {

class Bindings {
 public:
  Bindings(Context& context, const Program& program);

  /// Makes all allocations up front, so that a run cannot fail for want of memory, and starts to
  /// upload the inputs. Returns whether every address is unchanged since the last call, which a
  /// captured CUDA graph needs.
  bool bind(std::span<const Tensor> inputs, std::byte* arena);
  /// `fetch_outputs` queues the download to pinned memory. Once that is done, `deliver` copies it
  /// to the caller's tensors.
  void fetch_outputs() const;
  void deliver(std::span<const Tensor> outputs) const;

  /// The address of each buffer, then of each guard's expected value, and then of the evidence: the
  /// value that a failed check or guard saw. The next two functions give indices into this.
  const std::vector<void*>& addresses() const { return addresses_; }
  int expectation(size_t guard) const { return static_cast<int>(buffers_.size() + guard); }
  int evidence() const { return expectation(program_.guards().size()); }
  /// Whether the run reads memory that is the caller's.
  bool borrows() const { return borrows_; }

 private:
  struct CopiedTensor {
    int buffer;
    DeviceCopy device_copy;
    bool is_written;
  };

  void pack_constants(const std::vector<std::pair<int, Tensor>>& constants);
  void reserve(GrowableBuffer& room, size_t bytes, bool is_pinned = false) const;
  void send(std::span<const Tensor> inputs);

  Context& context_;
  const Program& program_;
  const std::vector<ir::Buffer>& buffers_;
  std::vector<CopiedTensor> copied_;
  std::vector<int> inputs_;                      // Indices into `buffers_`.
  std::vector<std::pair<int, size_t>> outputs_;  // Each buffer, and its offset.
  size_t output_bytes_ = 0, evidence_bytes_ = sizeof(double);
  std::shared_ptr<void> constants_;
  std::vector<void*> addresses_, before_;
  bool borrows_ = false;
  std::map<int, void*> lent_;  // Where each input lay when it was first read in place.
  // A CUDA graph has its addresses built in. So once an input that is read in place has changed its
  // address, this is set, and such inputs are copied to a fixed buffer.
  bool lenders_move_ = false;
};

}  // namespace onnxgrad::cuda
