// Where a program's buffers lie on the GPU, and how inputs and outputs get there and back.
#pragma once

#include "cuda/context.hpp"
#include "runtime/program.hpp"

namespace onnxgrad::cuda {

class Bindings {
 public:
  Bindings(Context& context, const Program& program);

  /// Makes all that can fail for want of memory happen, and starts to send the inputs. Returns
  /// whether every address is what it was the last time.
  bool bind(std::span<const Tensor> inputs, std::byte* arena);
  /// Queues the way back of the outputs, and copies them once that is done.
  void fetch_outputs() const;
  void deliver(std::span<const Tensor> outputs) const;

  /// One for each buffer, then for what each guard expects, and then the evidence of a failure.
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
  void reserve(Room& room, size_t bytes, bool is_pinned = false) const;
  void send(std::span<const Tensor> inputs);

  Context& context_;
  const Program& program_;
  const std::vector<ir::Buffer>& buffers_;
  std::vector<CopiedTensor> copied_;
  std::vector<int> inputs_;                      // Of the buffers.
  std::vector<std::pair<int, size_t>> outputs_;  // Each buffer, and its offset.
  size_t output_bytes_ = 0, evidence_bytes_ = sizeof(double);
  std::shared_ptr<void> constants_;
  std::vector<void*> addresses_, before_;
  bool borrows_ = false;
  // A graph holds addresses. So once borrowed inputs have moved, they are copied to a place that
  // stays.
  bool lenders_move_ = false;
};

}  // namespace onnxgrad::cuda
